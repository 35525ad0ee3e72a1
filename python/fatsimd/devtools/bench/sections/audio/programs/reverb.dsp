// The loop itself delays by one sample, and so does `mem` for the input.
network(l, r) = par(i, lines, +(ba.if(i % 2, r, l) * feeds(i) : mem) : @(int(lengths(i)) - 1)) ~ scatter
with {
    scatter = par(i, lines, *(gains(i)) : + ~ *(poles(i))) : ro.hadamard(lines);
};
process(l, r) = network(l, r) :> l * (1 - mix) + _ * mix, r * (1 - mix) + _ * mix;
