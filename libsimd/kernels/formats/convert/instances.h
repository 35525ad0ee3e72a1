/* Specializes the including file's dequantize, embed and quantize for each format, as dequantize_q4_0,
 * embed_q4_0, quantize_q4_0 and so on. The family "encode" quantizes the formats that are not listed here. */
#define ROUNDED_FORMATS(X) X(f32, ) X(f16, ) X(bf16, ) X(q8_0, ) X(q4_0, )

#define DEFINE_CONVERSION(name, id)                                                                          \
    KERNEL void name##_##id(FS_KERNEL_PARAMETERS) {                                                          \
        for (size_t row = first; row < last; row++)                                                          \
            name(FS_##id, args, row);                                                                        \
    }
#define DEFINE_READERS(id, ...) DEFINE_CONVERSION(dequantize, id) DEFINE_CONVERSION(embed, id)
#define DEFINE_WRITER(id, ...) DEFINE_CONVERSION(quantize, id)
FS_FORMATS(DEFINE_READERS)
ROUNDED_FORMATS(DEFINE_WRITER)

#define READER_ENTRIES(id, ...) {"dequantize." #id, dequantize_##id}, {"embed." #id, embed_##id},
#define WRITER_ENTRY(id, ...) {"quantize." #id, quantize_##id},
#define CONVERT_KERNELS FS_FORMATS(READER_ENTRIES) ROUNDED_FORMATS(WRITER_ENTRY)
