section(i) = fi.tf2(b0(i), b1(i), b2(i), a1(i), a2(i));
process = _ <: sum(i, bands, section(i) : section(i) : *(gains(i)));
