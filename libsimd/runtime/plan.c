#include "runtime/plan.h"

#include "base/memory.h"
#include "base/status.h"

/* Returns `array` with room for one more element, or NULL. */
static void *with_room(void *array, size_t count, size_t *capacity, size_t element) {
    if (count < *capacity)
        return array;
    void *larger = fs_allocate(2 * (count + 8) * element, "a plan");
    if (!larger)
        return NULL;
    if (array)
        memcpy(larger, array, count * element);
    fs_free(array);
    *capacity = 2 * (count + 8);
    return larger;
}

fatsimd_status fs_plan_check_open(const fatsimd_plan *plan) {
    FS_REQUIRE(plan, "the plan is NULL");
    FS_REQUIRE(!plan->fixed, "the plan has a run, so it can no longer change");
    return FATSIMD_OK;
}

fatsimd_status fs_plan_add_buffer(fatsimd_plan *plan, struct fs_buffer buffer, fatsimd_buffer *number) {
    FS_TRY(fs_plan_check_open(plan));
    FS_REQUIRE(number, "the pointer for a buffer's number is NULL");
    FS_REQUIRE(buffer.row_bytes <= (size_t)1 << 40 && plan->buffer_count < FS_MAX_DIMENSION,
               "a buffer with rows of %zu bytes is too large", buffer.row_bytes);
    struct fs_buffer *buffers =
        with_room(plan->buffers, plan->buffer_count, &plan->buffer_capacity, sizeof buffer);
    if (!buffers)
        return FATSIMD_NO_MEMORY;
    plan->buffers = buffers;
    *number = (fatsimd_buffer)plan->buffer_count++;
    buffers[*number] = buffer;
    return FATSIMD_OK;
}

fatsimd_status fs_plan_add_step(fatsimd_plan *plan, const struct fs_step *step) {
    struct fs_step *steps = with_room(plan->steps, plan->step_count, &plan->step_capacity, sizeof *step);
    if (!steps)
        return FATSIMD_NO_MEMORY;
    plan->steps = steps;
    steps[plan->step_count] = *step;
    steps[plan->step_count++].op = plan->op_count;
    fs_ref_retain(step->weights);
    return FATSIMD_OK;
}

void fs_plan_truncate(fatsimd_plan *plan, size_t steps, size_t buffers) {
    while (plan->step_count > steps)
        fs_ref_release(plan->steps[--plan->step_count].weights);
    while (plan->buffer_count > buffers)
        fs_free(plan->buffers[--plan->buffer_count].constant);
}

static void free_plan(void *object) {
    fatsimd_plan *plan = object;
    fs_plan_truncate(plan, 0, 0);
    fs_free(plan->steps);
    fs_free(plan->buffers);
    fs_free(plan);
}

fatsimd_status fatsimd_plan_create(size_t max_rows, fatsimd_plan **plan) {
    FS_REQUIRE(plan, "fatsimd_plan_create: the result pointer is NULL");
    *plan = NULL;
    FS_TRY(fs_start());
    FS_REQUIRE(max_rows <= FS_MAX_DIMENSION, "a batch of %zu rows is too large; the limit is %zu", max_rows,
               FS_MAX_DIMENSION);
    fatsimd_plan *made = fs_allocate(sizeof *made, "a plan");
    fatsimd_buffer none;
    if (!made || fs_plan_add_buffer(made, (struct fs_buffer){.kind = FS_CONSTANT}, &none)) {
        fs_free(made);
        return FATSIMD_NO_MEMORY;
    }
    made->ref = (struct fs_ref){1, free_plan};
    made->max_rows = max_rows;
    *plan = made;
    return FATSIMD_OK;
}

fatsimd_status fatsimd_plan_scratch(fatsimd_plan *plan, size_t row_bytes, fatsimd_buffer *buffer) {
    return fs_plan_add_buffer(plan, (struct fs_buffer){.kind = FS_SCRATCH, .row_bytes = row_bytes}, buffer);
}

fatsimd_status fatsimd_plan_external(fatsimd_plan *plan, size_t row_bytes, fatsimd_buffer *buffer) {
    return fs_plan_add_buffer(plan, (struct fs_buffer){.kind = FS_EXTERNAL, .row_bytes = row_bytes}, buffer);
}

fatsimd_status fatsimd_plan_constant(fatsimd_plan *plan, const void *data, size_t bytes,
                                     fatsimd_buffer *buffer) {
    FS_REQUIRE(data || !bytes, "fatsimd_plan_constant: the data is NULL");
    uint8_t *copy = fs_allocate(bytes, "a constant");
    if (!copy)
        return FATSIMD_NO_MEMORY;
    fatsimd_status status = fs_plan_add_buffer(plan, (struct fs_buffer){FS_CONSTANT, bytes, copy, 0}, buffer);
    if (status)
        fs_free(copy);
    else if (bytes)
        memcpy(copy, data, bytes);
    return status;
}

void fatsimd_plan_destroy(fatsimd_plan *plan) { fs_ref_release((struct fs_ref *)plan); }
