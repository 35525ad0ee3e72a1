#include "cpu/readings.h"

#include <string.h>

#define FEATURE_NAME(id, name) name,
static const char *const feature_names[] = {FS_FEATURES(FEATURE_NAME)};

const char *fs_feature_name(enum fs_feature feature) {
    return (unsigned)feature < FS_FEATURE_COUNT ? feature_names[feature] : NULL;
}

void fs_label_set(struct fs_label *label, const char *text, size_t size, const char *source) {
    const char *end = memchr(text, '\0', size);
    if (!end)
        end = text + size;
    while (text < end && *text == ' ')
        text++;
    while (text < end && end[-1] == ' ')
        end--;

    *label = (struct fs_label){.source = text < end ? source : "the processor reports none"};
    for (size_t i = 0; text + i < end && i + 1 < sizeof label->text; i++)
        label->text[i] = text[i] >= ' ' && text[i] <= '~' ? text[i] : '?';
}

void fs_cpu_decode(struct fs_cpu *cpu, const struct fs_cpu_readings *readings) {
    *cpu = (struct fs_cpu){
        .architecture = readings->architecture,
        .vendor = readings->vendor,
        .name = readings->name,
        .emulated = readings->emulated,
    };
    if (readings->architecture == FS_X86_64)
        fs_x86_decode(cpu, readings);
    else
        fs_arm_decode(cpu, readings);
    fs_topology_decode(cpu, &readings->topology);
}
