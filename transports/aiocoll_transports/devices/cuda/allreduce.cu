// A whole allreduce among the GPUs of a host, in one kernel on each. It follows kernels.cu.
//
// Each rank has an outbox that the others have mapped. It copies a piece of its input there, raises a flag,
// and waits for theirs. Nothing is ever written to a peer's memory, so a kernel that is late in hearing
// that its call has failed can do no harm.
//
// Every rank gives the same 16 bytes to the same thread, so a block waits only for its twins. Pieces take
// turns in the two halves of the outbox: whoever has raised the flag for one has finished reading the last.

constexpr uint32 MOST_RANKS = 16, MOST_BLOCKS = 32, THREADS = 512, EXPIRED = 2;

#ifdef __CUDA_ARCH__
INLINE uint64 nanoseconds() {
    uint64 time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
}
INLINE void relax() {}  // a simulation lets another thread run here
#endif

struct Outbox {
    volatile uint64 flags[MOST_BLOCKS];
    template <class T> INLINE Wide<T> *data() { return (Wide<T> *)(this + 1); }
};

// Ranks that share a process and a GPU share a launch too: two kernels need not run at the same time.
struct Seat { const void *input; void *output; uint64 rank; };

// `launch.py` has the same layout.
struct Meeting {
    Outbox *outboxes[MOST_RANKS];
    Seat seats[MOST_RANKS];
    volatile uint32 *abort;  // in pinned memory
    uint64 patience;         // nanoseconds for one wait. The host cannot abort while it is stuck behind us
    uint64 nonce;            // flags count up from here, so what an outbox held before means nothing
    uint64 count;            // of elements
    uint64 piece;            // in Wides
    double divisor;
    uint32 size, seat_count, in_slices;
};

// Tells the twins that this block has finished `step`, and waits until they have. False if the call is given up.
INLINE bool meet(const Meeting &meeting, uint32 rank, uint32 block, uint64 step) {
    const uint64 flag = meeting.nonce + step;
    bool is_aborted = false;
    __syncthreads();
    if (threadIdx.x == 0) {
        __threadfence_system();
        meeting.outboxes[rank]->flags[block] = flag;
    }
    __syncwarp();  // or a lane that spins might keep the one that raises the flag from running
    if (threadIdx.x < meeting.size && threadIdx.x != rank) {
        const uint64 began = nanoseconds();
        // A twin may be one step ahead. The abort flag lies across PCIe, so it is read only now and then.
        for (uint32 spins = 1; meeting.outboxes[threadIdx.x]->flags[block] - flag > 1; spins++) {
            relax();
            if (spins % 64) continue;
            if (nanoseconds() - began > meeting.patience) *meeting.abort = EXPIRED;
            if ((is_aborted = *meeting.abort)) break;
        }
        __threadfence_system();
    }
    return !__syncthreads_or(is_aborted);
}

// A user's buffer, 16 bytes at a time. It need not start or end on a multiple of that.
template <class T> struct Buffer {
    static constexpr uint32 lanes = 16 / sizeof(T);
    T *elements;
    uint64 count;

    INLINE bool is_whole(uint64 i) const { return uint64(elements) % 16 == 0 && (i + 1) * lanes <= count; }

    INLINE Wide<T> load(uint64 i) const {
        if (is_whole(i)) return ((Wide<T> *)elements)[i];
        Wide<T> wide = {};
#pragma unroll
        for (uint32 lane = 0; lane < lanes; lane++)
            if (i * lanes + lane < count) wide.lanes[lane] = elements[i * lanes + lane];
        return wide;
    }

    INLINE void store(uint64 i, Wide<T> wide) const {
        if (is_whole(i)) return void(((Wide<T> *)elements)[i] = wide);
#pragma unroll
        for (uint32 lane = 0; lane < lanes; lane++)
            if (i * lanes + lane < count) elements[i * lanes + lane] = wide.lanes[lane];
    }
};

template <class T> INLINE void assign(T &to, T from) { to = from; }
template <class T> INLINE void assign(float32 &to, T from) { to = widen(from); }
template <class T> INLINE void assign(T &to, float32 from) { to = narrow<T>(from); }
INLINE void assign(float32 &to, float32 from) { to = from; }

// Everyone's Wide at `place`, reduced in the order of the ranks, which gives them all the same bits.
template <class T, class Total, class Op> INLINE Wide<T> reduce_outboxes(const Meeting &meeting, uint64 place) {
    Total totals[Buffer<T>::lanes], operand;
    Wide<T> wide = meeting.outboxes[0]->data<T>()[place];
#pragma unroll
    for (uint32 lane = 0; lane < Buffer<T>::lanes; lane++) assign(totals[lane], wide.lanes[lane]);
    for (uint32 rank = 1; rank < meeting.size; rank++) {
        wide = meeting.outboxes[rank]->data<T>()[place];
#pragma unroll
        for (uint32 lane = 0; lane < Buffer<T>::lanes; lane++) {
            assign(operand, wide.lanes[lane]);
            totals[lane] = Op::combine(totals[lane], operand);
        }
    }
#pragma unroll
    for (uint32 lane = 0; lane < Buffer<T>::lanes; lane++)
        assign(wide.lanes[lane], Op::finish(totals[lane], meeting.divisor));
    return wide;
}

// Without `in_slices`, every rank reduces all of a piece. With it, each reduces one slice and reads the others'.
template <class T, class Total, class Op> INLINE void allreduce(const Meeting &meeting) {
    const Seat &seat = meeting.seats[blockIdx.x % meeting.seat_count];
    const uint32 rank = seat.rank, block = blockIdx.x / meeting.seat_count;
    const uint32 thread = block * THREADS + threadIdx.x, stride = gridDim.x / meeting.seat_count * THREADS;
    const Buffer<T> input = {(T *)seat.input, meeting.count}, output = {(T *)seat.output, meeting.count};
    const uint64 wides = (meeting.count + Buffer<T>::lanes - 1) / Buffer<T>::lanes;
    Wide<T> *own = meeting.outboxes[rank]->data<T>();

    for (uint64 start = 0, half = 0, step = 0; start < wides; start += meeting.piece, half ^= meeting.piece) {
        const uint32 length = wides - start < meeting.piece ? wides - start : meeting.piece;
        const uint32 slice = (length + meeting.size - 1) / meeting.size;
        for (uint32 i = thread; i < length; i += stride) own[half + i] = input.load(start + i);
        if (!meet(meeting, rank, block, step++)) return;

        for (uint32 i = thread; i < length; i += stride) {
            if (meeting.in_slices && i / slice != rank) continue;
            const Wide<T> result = reduce_outboxes<T, Total, Op>(meeting, half + i);
            output.store(start + i, result);
            if (meeting.in_slices) own[half + i] = result;
        }
        if (!meeting.in_slices) continue;
        if (!meet(meeting, rank, block, step++)) return;

        // Each rank begins with the next one's slice, so that they do not all read from the same GPU.
        for (uint32 distance = 1; distance < meeting.size; distance++) {
            const uint32 peer = (rank + distance) % meeting.size, first = peer * slice;
            const uint32 stop = first + slice < length ? first + slice : length;
            for (uint32 i = first + (thread + stride - first % stride) % stride; i < stop; i += stride)
                output.store(start + i, meeting.outboxes[peer]->data<T>()[half + i]);
        }
    }
}

#define OPERATION(op)                                                                                        \
    struct Op_##op {                                                                                         \
        template <class T> static INLINE T combine(T a, T b) { return op_##op(a, b); }                       \
        template <class T> static INLINE T finish(T total, double) { return total; }                         \
    };

OPERATION(sum) OPERATION(prod) OPERATION(min) OPERATION(max) OPERATION(band) OPERATION(bor) OPERATION(bxor)

struct Op_avg : Op_sum {
    template <class T> static INLINE T finish(T total, double divisor) { return op_divide(total, divisor); }
};

#define ALLREDUCE(name, T, Total, op)                                                                        \
    extern "C" __global__ void __launch_bounds__(THREADS) name(const Meeting meeting) {                      \
        allreduce<T, Total, Op_##op>(meeting);                                                               \
    }
