/* Chooses a variant: the one that the plan asks for, or else the widest. If a kill switch, the CPU or the OS
 * rules that out, the next narrower one runs. */
#include "base/status.h"
#include "runtime/registry.h"

#define REASON_ROW(code, text) {#code, text},
static const struct {
    const char *code, *text;
} reasons[] = {{NULL, NULL}, FS_REASONS(REASON_ROW)};

const char *fs_reason_code(enum fs_reason reason) { return reasons[reason].code; }
const char *fs_reason_text(enum fs_reason reason) { return reasons[reason].text; }

static bool cpu_runs(enum fs_isa isa) {
    return !(fs_isa_needs(isa) & ~fs_registry.cpu.usable) &&
           (isa != FS_ISA_amx || fs_registry.amx != FS_AMX_REFUSED);
}

/* Permission enlarges every signal frame of the process, so it is only asked for when a plan wants AMX.
 * Two threads may both ask, and get the same answer. */
static void ask_for_amx(void) {
    if (fs_registry.amx == FS_AMX_NOT_ASKED) {
        struct fs_cpu cpu = fs_registry.cpu; /* a refusal changes it, and others are reading it */
        fs_registry.amx = fs_cpu_request_amx(&cpu) ? FS_AMX_GRANTED : FS_AMX_REFUSED;
    }
}

static bool limited(void) {
    return fs_registry.limit != FS_ISA_NONE && fs_isa_of_this_architecture(fs_registry.limit);
}

enum fs_reason fs_isa_rejection(enum fs_isa isa) {
    unsigned switched_off = atomic_load(&fs_registry.switched_off);
    if (!fs_isa_of_this_architecture(isa))
        return FS_REASON_other_architecture;
    if (limited() && isa > fs_registry.limit)
        return FS_REASON_isa_limit;
    if (fs_registry.disabled >> isa & 1)
        return FS_REASON_disabled;
    if (switched_off >> isa & 1)
        return FS_REASON_switched_off;
    for (enum fs_isa other = 0; other < isa; other++)
        if ((fs_registry.disabled | switched_off) >> other & 1 && !(fs_isa_needs(other) & ~fs_isa_needs(isa)))
            return FS_REASON_needs_disabled_isa;
    if (fs_isa_needs(isa) & ~fs_registry.cpu.present)
        return FS_REASON_cpu_lacks_feature;
    if (!cpu_runs(isa))
        return FS_REASON_os_lacks_support;
    return fs_registry.built >> isa & 1 ? FS_ALLOWED : FS_REASON_not_built;
}

enum fs_reason fs_variant_rejection(const struct fs_kernel *kernel, enum fs_isa isa) {
    if (kernel->disabled >> isa & 1)
        return FS_REASON_disabled;
    if (atomic_load(&kernel->switched_off) >> isa & 1)
        return FS_REASON_switched_off;
    enum fs_reason reason = fs_isa_rejection(isa);
    return reason || kernel->variants[isa] ? reason : FS_REASON_not_built;
}

enum fs_reason fs_default_rejection(enum fs_isa isa) {
    enum fs_reason reason = fs_isa_rejection(isa);
    return !reason && fs_is_by_request(isa) ? FS_REASON_awaits_tuning : reason;
}

enum fs_isa fs_resolved_isa(void) {
    enum fs_isa isa = FS_ISA_COUNT - 1;
    while (fs_default_rejection(isa))
        isa--;
    return isa;
}

/* What a receipt calls "requested". If the plan asks for nothing, it is the widest variant that the CPU runs,
 * or a FATSIMD_ISA that the CPU lacks. A kill switch then shows as the difference to "effective". */
static enum fs_isa requested_isa(const struct fs_kernel *kernel, enum fs_isa request) {
    if (request == FS_ISA_NONE && limited() && !cpu_runs(fs_registry.limit))
        request = fs_registry.limit;
    enum fs_isa isa = request == FS_ISA_NONE ? FS_ISA_COUNT - 1 : request;
    while (isa &&
           (!kernel->variants[isa] || (request == FS_ISA_NONE && (!cpu_runs(isa) || fs_is_by_request(isa)))))
        isa--;
    return isa;
}

static enum fs_isa next_narrower(const struct fs_kernel *kernel, enum fs_isa isa) {
    do
        isa--;
    while (fs_variant_rejection(kernel, isa));
    return isa;
}

struct fs_choice fs_select_for_few_rows(const struct fs_kernel *kernel, struct fs_choice choice) {
    return (struct fs_choice){choice.requested, (uint8_t)next_narrower(kernel, choice.effective),
                              FS_REASON_shape_gate};
}

struct fs_choice fs_select(const struct fs_kernel *kernel, enum fs_isa request) {
    if (request != FS_ISA_NONE && !fs_isa_of_this_architecture(request))
        return (struct fs_choice){(uint8_t)request, fs_select(kernel, FS_ISA_NONE).effective,
                                  FS_REASON_other_architecture};
    enum fs_isa wanted = requested_isa(kernel, request), isa = wanted;
    if (wanted == FS_ISA_amx && !fs_variant_rejection(kernel, wanted))
        ask_for_amx();
    enum fs_reason reason = fs_variant_rejection(kernel, wanted);
    if (reason) {
        isa = next_narrower(kernel, wanted);
    } else {
        int variants = 0;
        for (enum fs_isa each = 0; each < FS_ISA_COUNT; each++)
            variants += kernel->variants[each] != NULL;
        reason = request != FS_ISA_NONE                   ? FS_REASON_requested
                 : variants == 1 && fs_registry.built > 1 ? FS_REASON_only_variant
                                                          : FS_REASON_widest_usable;
    }
    return (struct fs_choice){(uint8_t)wanted, (uint8_t)isa, (uint8_t)reason};
}

fatsimd_status fatsimd_isa(const char **name) {
    FS_TRY(fs_start());
    FS_REQUIRE(name, "fatsimd_isa: the result pointer is NULL");
    *name = fs_isa_name(fs_resolved_isa());
    return FATSIMD_OK;
}

fatsimd_status fatsimd_switch(const char *name, int on) {
    struct fs_kernel *kernel;
    enum fs_isa isa;
    FS_TRY(fs_start());
    FS_REQUIRE(name, "fatsimd_switch: the name is NULL");
    FS_TRY(fs_find_variant(name, "fatsimd_switch", &kernel, &isa));
    FS_REQUIRE(on || isa != FS_ISA_scalar, "%s cannot be switched off; it is the last resort", name);
    _Atomic unsigned *bits = kernel ? &kernel->switched_off : &fs_registry.switched_off;
    if (on)
        atomic_fetch_and(bits, ~(1u << isa));
    else
        atomic_fetch_or(bits, 1u << isa);
    atomic_fetch_add(&fs_registry.epoch, 1);
    return FATSIMD_OK;
}
