// How the simulated runtime calls a kernel that the host's compiler has built.
#pragma once

struct SimulatedKernel {
    int count;
    unsigned long sizes[8];
    unsigned long alignments[8];  // of what a pointer points to; 0 for other arguments
    void (*run)(void **arguments, unsigned blocks, unsigned threads);
};

#ifdef BUILDING_KERNELS
#define __device__
#define __forceinline__ inline

struct Index {
    unsigned x;
};
static thread_local Index threadIdx, blockIdx, blockDim, gridDim;

template <class T> constexpr unsigned long pointee_alignment = 0;
template <class T> constexpr unsigned long pointee_alignment<T *> = alignof(T);

template <class... Arguments> struct Caller {
    template <void (*kernel)(Arguments...), int... i>
    static void call(void **arguments, unsigned blocks, unsigned threads) {
        gridDim.x = blocks, blockDim.x = threads;
        for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++)
            for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++) kernel(*(Arguments *)arguments[i]...);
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
