#define _GNU_SOURCE
#include "memory.h"

#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

enum { MAPPING_STEP = 16 << 20 };

const char *mapping_reach(mapping_t *mapping, size_t offset, size_t length) {
    if (offset + length > mapping->size) {
        size_t size = ((offset + length) / MAPPING_STEP + 1) * MAPPING_STEP;
        if (size > mapping->limit) size = mapping->limit;
        char *address = mremap(mapping->address, mapping->size, size, MREMAP_MAYMOVE);
        if (address == MAP_FAILED) return NULL;
        mapping->address = address;
        mapping->size = size;
    }
    return mapping->address + offset;
}

bool process_read(const process_t *process, uint64_t address, char *into, size_t length) {
    uint64_t member = 0;
    struct iovec here[] = {{into, length}, {&member, sizeof member}};
    struct iovec there[] = {{(void *)address, length}, {(void *)process->member_address, sizeof member}};
    return process_vm_readv(process->pid, here, 2, there, 2, 0) == (ssize_t)(length + sizeof member) &&
           member == process->member;
}

void discard_pages(char *bytes, size_t length) {
    uintptr_t page = getpagesize();
    uintptr_t start = ((uintptr_t)bytes + page - 1) / page * page;
    uintptr_t end = ((uintptr_t)bytes + length) / page * page;
    if (start < end) madvise((void *)start, end - start, MADV_REMOVE);
}
