equalize = seq(i, sections, fi.tf2(b0(i), b1(i), b2(i), a1(i), a2(i)));
loudest(l, r) = max(abs(l), abs(r));
follow(rising, falling, x) = tick ~ _ with { tick(y) = x + (y - x) * ba.if(y < x, rising, falling); };

compress(l, r) = l * gain, r * gain
with {
    wanted = max(0, log(max(1e-10, loudest(l, r))) - threshold) * slope;
    gain = drive * exp(0 - follow(attack, release, wanted));
};

limit(l, r) = side(l), side(r)
with {
    most = max(0, loudest(l, r) - ceiling) : ba.slidingMax(window, window);
    gain = ceiling / (ceiling + (follow(0, recovery, most) : ba.slidingSump(window, window)) / window);
    side(x) = x @ (window - 1) * gain : max(0 - ceiling) : min(ceiling);
};

process = equalize, equalize : compress : ma.tanh, ma.tanh : limit;
