// How the simulated runtime calls a kernel that the host's compiler has built.
#pragma once

struct SimulatedKernel {
    int count;
    unsigned long sizes[8];
    unsigned long alignments[8];  // of what a pointer points to; 0 for other arguments
    void (*run)(void **arguments, unsigned blocks, unsigned threads, unsigned resident_blocks);
};

#ifdef BUILDING_KERNELS
#define __device__
#define __launch_bounds__(threads)
#define __forceinline__ inline

struct Index {
    unsigned x;
};
static thread_local Index threadIdx, blockIdx, blockDim, gridDim;

#ifdef THREADS_MEET
#include "fibers.h"
#else
template <class Kernel> void run_threads(unsigned, Kernel kernel) {
    for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++)
        for (threadIdx.x = 0; threadIdx.x < blockDim.x; threadIdx.x++) kernel();
}
#endif

template <class T> constexpr unsigned long pointee_alignment = 0;
template <class T> constexpr unsigned long pointee_alignment<T *> = alignof(T);

template <class... Arguments> struct Caller {
    template <void (*kernel)(Arguments...), int... i>
    static void call(void **arguments, unsigned blocks, unsigned threads, unsigned resident_blocks) {
        gridDim.x = blocks, blockDim.x = threads;
        run_threads(resident_blocks, [=] { kernel(*(Arguments *)arguments[i]...); });
    }

    template <void (*kernel)(Arguments...), int... i> static constexpr SimulatedKernel describe() {
        if constexpr (sizeof...(i) < sizeof...(Arguments)) return describe<kernel, i..., sizeof...(i)>();
        else
            return {
                sizeof...(i), {sizeof(Arguments)...}, {pointee_alignment<Arguments>...}, call<kernel, i...>};
    }
};

template <class... Arguments> Caller<Arguments...> caller_of(void (*)(Arguments...));

#define SIMULATE(name) \
    extern "C" const SimulatedKernel simulated_##name = decltype(caller_of(name))::describe<name>();
#endif
