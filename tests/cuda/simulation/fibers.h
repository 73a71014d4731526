// Runs the threads of a kernel that waits, at barriers or for other kernels, as fibers. For x86-64.
//
// They take turns in an order that changes, and a block now and then lags, so a missing barrier shows.
// Only so many blocks are resident, and the next starts when one has ended. Memory is ordered as the host's.
#pragma once

#include <stdlib.h>
#include <time.h>
#include <unistd.h>

// Saves the registers that a callee must keep, leaves the stack pointer in `from`, and goes on at `to`.
extern "C" __attribute__((visibility("hidden"))) void switch_fiber(void **from, void *to);
asm(".text\nswitch_fiber:\n"
    "push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15\n"
    "mov %rsp, (%rdi); mov %rsi, %rsp\n"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx; ret");

namespace fibers {

constexpr unsigned STACK_WORDS = 512, SAVED_REGISTERS = 6;
enum State { READY, AT_BARRIER, ENDED };

struct Fiber {
    State state;
    void *stack_pointer;
    alignas(16) void *stack[STACK_WORDS];
};

struct Block {
    unsigned index, waiting, ended;
    int any, last_any;
    Fiber *fibers;
};

static thread_local struct {
    void *scheduler;
    Block *block;
    Fiber *fiber;
    void (*call)(void *);
    void *kernel;
    bool has_moved;
} now;

inline void yield(State state) {
    now.fiber->state = state;
    switch_fiber(&now.fiber->stack_pointer, now.scheduler);
}

static void enter() {
    now.call(now.kernel);
    now.block->ended++, now.has_moved = true;
    yield(ENDED);
}

static void start(Block &block, unsigned index) {
    block = {index, 0, 0, 0, 0, block.fibers};
    for (Fiber *fiber = block.fibers; fiber < block.fibers + blockDim.x; fiber++) {
        fiber->state = READY, fiber->stack[STACK_WORDS - 2] = (void *)enter;
        fiber->stack_pointer = &fiber->stack[STACK_WORDS - 2 - SAVED_REGISTERS];
    }
}

static void give_turns(Block &block, unsigned shuffle) {
    now.block = &block, blockIdx.x = block.index;
    for (unsigned turn = 0; turn < blockDim.x; turn++) {
        threadIdx.x = (shuffle & 1 ? turn + shuffle : blockDim.x - turn + shuffle) % blockDim.x;
        now.fiber = &block.fibers[threadIdx.x];
        if (now.fiber->state == READY) switch_fiber(&now.scheduler, now.fiber->stack_pointer);
    }
    if (!block.waiting || block.waiting + block.ended < blockDim.x) return;
    if (block.ended) abort();  // a barrier that some threads never reach
    block.last_any = block.any, block.any = block.waiting = 0;
    for (unsigned thread = 0; thread < blockDim.x; thread++) block.fibers[thread].state = READY;
}

}  // namespace fibers

inline int __syncthreads_or(int predicate) {
    fibers::Block *block = fibers::now.block;
    block->any |= predicate, block->waiting++, fibers::now.has_moved = true;
    fibers::yield(fibers::AT_BARRIER);
    return block->last_any;
}

inline void __syncthreads() { __syncthreads_or(0); }
inline void __threadfence_system() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
inline void __syncwarp() {}
inline void relax() { fibers::yield(fibers::READY); }

inline unsigned long long nanoseconds() {
    timespec time;
    return clock_gettime(CLOCK_MONOTONIC, &time), time.tv_sec * 1000000000ull + time.tv_nsec;
}

template <class Kernel> void run_threads(unsigned resident, Kernel kernel) {
    using namespace fibers;
    now.kernel = &kernel, now.call = [](void *erased) { (*(Kernel *)erased)(); };
    unsigned next = 0, running = resident = resident < gridDim.x ? resident : gridDim.x, seed = (size_t)&kernel + getpid();
    Fiber *all = (Fiber *)malloc(sizeof(Fiber) * resident * blockDim.x);
    Block *blocks = (Block *)calloc(resident, sizeof(Block));
    for (; next < resident; next++) blocks[next].fibers = all + next * blockDim.x, start(blocks[next], next);
    while (running) {
        now.has_moved = false;
        for (Block *block = blocks; block < blocks + resident; block++) {
            if (block->ended == blockDim.x || rand_r(&seed) % 4 == 0) continue;
            give_turns(*block, rand_r(&seed) % 1024);
            if (block->ended == blockDim.x) next < gridDim.x ? start(*block, next++) : void(running--);
        }
        if (!now.has_moved) usleep(50);
    }
    free(blocks), free(all);
}
