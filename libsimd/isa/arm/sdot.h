/* Before version 16, clang only declares these intrinsics if the whole file is built for them, which
 * would let them leak into baseline code. Assembly works with every compiler. */

enum { NARROW_NR = 4, WIDE_NR = 4 };

INLINE vi narrow_step(vi dot, vi codes, vi x) {
    __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(dot) : "w"(codes), "w"(x));
    return dot;
}

/* Against group `lane` of the four in `x`. */
INLINE vi arm_sdot_lane(vi dot, vi codes, vi x, int lane) {
    if (lane == 0)
        __asm__("sdot %0.4s, %1.16b, %2.4b[0]" : "+w"(dot) : "w"(codes), "w"(x));
    else if (lane == 1)
        __asm__("sdot %0.4s, %1.16b, %2.4b[1]" : "+w"(dot) : "w"(codes), "w"(x));
    else if (lane == 2)
        __asm__("sdot %0.4s, %1.16b, %2.4b[2]" : "+w"(dot) : "w"(codes), "w"(x));
    else
        __asm__("sdot %0.4s, %1.16b, %2.4b[3]" : "+w"(dot) : "w"(codes), "w"(x));
    return dot;
}
