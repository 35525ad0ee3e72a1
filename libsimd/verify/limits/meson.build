limit_sources = files('limits.c', 'scalar.c')
probed = ['X(scalar)']
foreach isa, built : buildable
  if built and isa != 'scalar'
    limit_sources += configure_file(input: 'vector.c.in', output: isa + '.c', configuration: {'ISA': isa})
    probed += 'X(@0@)'.format(isa)
  endif
endforeach
limit_sources += configure_file(output: 'probed.h', configuration: {'FS_PROBED(X)': ' '.join(probed)})
