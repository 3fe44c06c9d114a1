// Prints a Sysprof capture, as Sysprof's own library reads it, one record a line.
#include <inttypes.h>
#include <stdio.h>
#include <sysprof-capture.h>

static bool print_jitmap(const SysprofCaptureJitmap *map) {
    SysprofCaptureJitmapIter entries;
    SysprofCaptureAddress address;
    const char *name;
    if (!map) return false;
    sysprof_capture_jitmap_iter_init(&entries, map);
    while (sysprof_capture_jitmap_iter_next(&entries, &address, &name))
        printf("name\t%" PRIx64 "\t%s\n", address, name);
    return true;
}

static bool print_sample(const SysprofCaptureSample *sample) {
    if (!sample) return false;
    printf("sample");
    for (int i = sample->n_addrs; i-- > 0;) printf("\t%" PRIx64, sample->addrs[i]);
    return puts("");
}

static bool print_record(SysprofCaptureReader *reader, SysprofCaptureFrameType type) {
    switch (type) {
    case SYSPROF_CAPTURE_FRAME_JITMAP:
        return print_jitmap(sysprof_capture_reader_read_jitmap(reader));
    case SYSPROF_CAPTURE_FRAME_SAMPLE:
        return print_sample(sysprof_capture_reader_read_sample(reader));
    case SYSPROF_CAPTURE_FRAME_PROCESS: {
        const SysprofCaptureProcess *process = sysprof_capture_reader_read_process(reader);
        return process && printf("process\t%s\n", process->cmdline);
    }
    case SYSPROF_CAPTURE_FRAME_MARK: {
        const SysprofCaptureMark *mark = sysprof_capture_reader_read_mark(reader);
        return mark && printf("mark\t%s\t%" PRId64 "\n", mark->name, mark->duration);
    }
    case SYSPROF_CAPTURE_FRAME_CTRDEF: {
        const SysprofCaptureCounterDefine *new = sysprof_capture_reader_read_counter_define(reader);
        return new && printf("counter\t%s\t%d\n", new->counters[0].name, new->counters[0].id);
    }
    case SYSPROF_CAPTURE_FRAME_CTRSET: {
        const SysprofCaptureCounterSet *set = sysprof_capture_reader_read_counter_set(reader);
        return set && printf("value\t%u\t%" PRId64 "\n", set->values[0].ids[0], set->values[0].values[0].v64);
    }
    default:
        return sysprof_capture_reader_skip(reader);
    }
}

int main(int argc, char **argv) {
    SysprofCaptureReader *reader = argc > 1 ? sysprof_capture_reader_new(argv[1]) : NULL;
    SysprofCaptureFrameType type;
    if (!reader) return 1;
    while (sysprof_capture_reader_peek_type(reader, &type))
        if (!print_record(reader, type)) return 1;
    return 0;
}
