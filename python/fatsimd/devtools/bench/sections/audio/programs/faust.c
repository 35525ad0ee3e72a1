/* Follows the C that Faust writes. */
static mydsp instance;

void start(void) { initmydsp(&instance, 48000); }

void process(int frames, float **in, float **out) { computemydsp(&instance, frames, in, out); }
