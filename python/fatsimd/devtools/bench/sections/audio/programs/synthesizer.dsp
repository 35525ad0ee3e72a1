phasor(step) = (+(step) : ma.frac) ~ _ : mem;

saw(i) = 2 * phase - 1 + after * after - before * before
with {
    phase = phasor(steps(i));
    after = max(0, 1 - phase * periods(i));
    before = max(0, 1 - (1 - phase) * periods(i));
};

ladder(i, x) = tick ~ si.bus(4) : !, !, !, !, _
with {
    g = gains(i);
    tick(s0, s1, s2, s3) = 2 * y0 - s0, 2 * y1 - s1, 2 * y2 - s2, 2 * y3 - s3, y3
    with {
        u = (x - (((s0 * g + s1) * g + s2) * g + s3) * resonances(i)) * scales(i) : max(-1.5) : min(1.5);
        y0 = (u - u * u * u * (4.0 / 27)) * g + s0 * keeps(i);
        y1 = y0 * g + s1 * keeps(i);
        y2 = y1 * g + s2 * keeps(i);
        y3 = y2 * g + s3 * keeps(i);
    };
};

adsr(held) = tick ~ _
with {
    left = attack + 1 - ((+(1) : *(held)) ~ _);
    pressed(level) = ba.if(left < 1, sustain + (level - sustain) * decay, level + (1 - level) / left);
    tick(level) = ba.if(held, pressed(level), level * release);
};

voice(i) = ladder(i, saw(i)) * adsr(phasor(beats(i)) < 0.5) <: *(lefts(i)), *(rights(i));
process = par(i, voices, voice(i)) :> _, _;
