// A model of the CUDA calls that CuPy and aiocoll make, with two devices.
//
// A stream is a thread that dawdles before each step, so that a missing wait shows. Device memory has an
// address that faults when the host touches it, and a second mapping that only copies and kernels use.
// Streams share CUDA_DEVICE_MAX_CONNECTIONS queues, each of which starts its steps in order. Loading a module
// holds the device's lock until its streams have drained. Timing and the arithmetic units are not modelled.

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <random>
#include <shared_mutex>
#include <string>
#include <thread>
#include <vector>

#include "launch.h"

namespace {

enum Status {
    OK = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_DEVICE = 101, INVALID_IMAGE = 200,
    INVALID_CONTEXT = 201, NO_PEER_ACCESS = 217, INVALID_HANDLE = 400, NOT_FOUND = 500, NOT_READY = 600,
    ILLEGAL_ADDRESS = 700, PEER_ACCESS_ENABLED = 704, MISALIGNED_ADDRESS = 716, NOT_SUPPORTED = 801,
    CAPTURE_UNSUPPORTED = 900, CAPTURE_INVALIDATED = 901, CAPTURED_EVENT = 907,
};
constexpr int DEVICES = 2, HOST = -1, MULTIPROCESSORS = 4, GREATEST_PRIORITY = -5;
constexpr size_t DEVICE_BYTES = size_t{1} << 32;

using Lock = std::unique_lock<std::mutex>;
using Clock = std::chrono::steady_clock;

}  // namespace

// What tests set and read. `Knobs` in __init__.py has the same layout.
struct Knobs {
    std::atomic<long> error[DEVICES];  // sticky, as after a kernel's fault: queued work is dropped
    std::atomic<long> uses[DEVICES];   // calls that make the device's context, which takes memory, if it has none
    std::atomic<long> fail_launches;   // the next kernel faults when it runs
    std::atomic<long> refuse_memory, refuse_ipc, refuse_peers;
    std::atomic<long> host_accesses;   // copies and kernels that touched host memory
    std::atomic<long> copies, launches, flushes;
    std::atomic<long> events_made, events_recorded;
    std::atomic<long> remote_loads;    // kernels that were given another device's memory
    std::atomic<long> loading;         // loads of modules that are under way
    std::atomic<long> stalls;          // calls that had to wait for one, on a thread that had the GIL or ran a loop
    std::atomic<long> gil_releases;    // calls for which the main thread let go of the GIL
    std::atomic<long> path;            // between the two devices: 0 for NVLink, else NVML's common ancestor
} sim_knobs;

namespace {

// A thread starts with no context. The runtime gives it that of its device; the driver does not.
thread_local int current = 0;
thread_local bool has_context = false;
void use_context() { has_context = true, sim_knobs.uses[current]++; }

std::mutex &tables = *new std::mutex;  // never destroyed: streams may outlive main
std::atomic<bool> peer_access[DEVICES][DEVICES];

// Loading

auto *device_locks = new std::shared_mutex[DEVICES];

auto has_gil = (int (*)())dlsym(RTLD_DEFAULT, "PyGILState_Check");
void count_call() { sim_knobs.gil_releases += gettid() == getpid() && !has_gil(); }

// Every call that uses a device's context passes through here.
void pass_lock(int device) {
    count_call();
    std::shared_lock lock(device_locks[device], std::try_to_lock);
    if (lock) return;
    sim_knobs.stalls += has_gil() || gettid() == getpid();
    lock.lock();
}

// Graphs. Nothing is really captured: only whether a capture survives is modelled.

enum CaptureMode { GLOBAL, THREAD_LOCAL, RELAXED };
struct Capture {
    int mode;
    std::thread::id thread;
    bool is_spoiled;
};
auto &captures = *new std::map<void *, Capture>;
thread_local int capture_mode = GLOBAL;

// For what CUDA calls potentially unsafe: allocating, querying and waiting.
int spoil_captures() {
    Lock lock(tables);
    int status = OK;
    for (auto &[_, capture] : captures) {
        bool is_own = capture.thread == std::this_thread::get_id() && capture.mode != RELAXED;
        if (capture_mode != RELAXED && (is_own || (capture_mode == GLOBAL && capture.mode == GLOBAL)))
            capture.is_spoiled = true, status = CAPTURE_UNSUPPORTED;
    }
    return status;
}

bool is_capturing(void *stream) {
    Lock lock(tables);
    return captures.count(stream);
}

// Memory

struct Allocation {
    char *address, *backing;
    size_t size;
    int device, file;
    int owner;  // the device that it lies on, where `device` has only mapped it
};
auto &allocations = *new std::map<char *, Allocation>;
std::atomic<size_t> used[DEVICES];

// The allocation that holds `pointer`. For pageable memory its address is null.
Allocation find(const void *pointer) {
    Lock lock(tables);
    auto after = allocations.upper_bound((char *)pointer);
    if (after != allocations.begin()) {
        Allocation found = std::prev(after)->second;
        if (pointer < found.address + found.size) return found;
    }
    return {nullptr, nullptr, 0, HOST, -1, HOST};
}

// Where the bytes really are, or null if they run past their allocation.
char *resolve(const void *pointer, size_t size) {
    Allocation home = find(pointer);
    if (!home.address) return (char *)pointer;
    size_t offset = (char *)pointer - home.address;
    return offset + size <= home.size ? home.backing + offset : nullptr;
}

int map(void **out, int file, size_t size, int device, int owner) {
    char *backing = (char *)mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    char *address = device == HOST ? backing : (char *)mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANON, -1, 0);
    if (backing == MAP_FAILED || address == MAP_FAILED) return OUT_OF_MEMORY;
    if (device != HOST) used[device] += size;
    Lock lock(tables);
    allocations[address] = {address, backing, size, device, file, owner};
    *out = address;
    return OK;
}

int allocate(void **out, size_t size, int device) {
    if (device != HOST && (sim_knobs.refuse_memory || size > DEVICE_BYTES - used[device])) return OUT_OF_MEMORY;
    int file = memfd_create("simulated CUDA memory", MFD_CLOEXEC);
    return ftruncate(file, size ? size : 1) ? OUT_OF_MEMORY : map(out, file, size ? size : 1, device, device);
}

// Streams

struct Stream;
struct Point {
    std::shared_ptr<Stream> stream;
    long step = 0;
    bool passed() const;
    void wait() const;
};

// A step that waits, for its own stream or for anything else, holds up all that are behind it in its queue.
struct Queue {
    std::mutex mutex;
    std::condition_variable changed;
    long queued = 0, started = 0, streams = 0;

    void await_turn(long ticket) {
        Lock lock(mutex);
        changed.wait(lock, [&] { return started == ticket; });
    }

    void move_on() {
        Lock lock(mutex);
        started++;
        changed.notify_all();
    }
};

Queue &least_used_queue(int device) {
    static const char *setting = getenv("CUDA_DEVICE_MAX_CONNECTIONS");
    static const int count = std::clamp(setting ? atoi(setting) : 8, 1, 32);
    static auto queues = new Queue[DEVICES][32];
    return *std::min_element(queues[device], queues[device] + count, [](auto &a, auto &b) { return a.streams < b.streams; });
}

struct Step {
    long ticket;
    std::function<void()> wait, work;
};

struct Stream : std::enable_shared_from_this<Stream> {
    int device, priority;
    bool blocking, destroyed = false;
    Queue &queue;
    std::mutex mutex;
    std::condition_variable changed;
    std::deque<Step> steps;
    long queued = 0, done = 0;

    Stream(int device, bool blocking, int priority)
        : device(device), priority(priority), blocking(blocking), queue(least_used_queue(device)) {
        queue.streams++;
    }

    Point end() {
        Lock lock(mutex);
        return {shared_from_this(), queued};
    }

    void run() {
        std::minstd_rand random((size_t)this);
        for (Lock lock(mutex);; changed.notify_all()) {
            changed.wait(lock, [&] { return destroyed || !steps.empty(); });
            if (steps.empty()) return;
            Step step = std::move(steps.front());
            steps.pop_front();
            lock.unlock();
            queue.await_turn(step.ticket);
            if (!sim_knobs.error[device]) step.wait();
            queue.move_on();
            if (random() % 4 == 0) usleep(random() % 100);
            if (!sim_knobs.error[device]) step.work();
            lock.lock();
            done++;
        }
    }
};

bool Point::passed() const {
    if (!stream) return true;
    Lock lock(stream->mutex);
    return stream->done >= step;
}

void Point::wait() const {
    if (!stream) return;
    Lock lock(stream->mutex);
    stream->changed.wait(lock, [&] { return stream->done >= step; });
}

auto &streams = *new std::map<Stream *, std::shared_ptr<Stream>>;
Stream *default_streams[DEVICES];

Stream *start_stream(bool blocking, int priority = 0) {
    auto stream = std::make_shared<Stream>(current, blocking, priority);
    streams[stream.get()] = stream;
    std::thread([stream] { stream->run(); }).detach();
    return stream.get();
}

Stream *stream_of(void *handle) {
    if ((size_t)handle > 2) return (Stream *)handle;
    Lock lock(tables);
    if (!default_streams[current]) default_streams[current] = start_stream(true);
    return default_streams[current];
}

std::vector<Point> ends_of(std::function<bool(Stream *)> chosen) {
    Lock lock(tables);
    std::vector<Point> ends;
    for (auto &[stream, _] : streams)
        if (chosen(stream)) ends.push_back(stream->end());
    return ends;
}

// The default stream and the blocking streams of its device wait for each other.
Point enqueue(Stream *stream, std::function<void()> work, std::function<void()> wait = [] {}) {
    std::vector<Point> before;
    if (stream->blocking)
        before = ends_of([&](Stream *other) {
            Stream *shared = default_streams[stream->device];
            return other->device == stream->device && other->blocking && (other == shared) != (stream == shared);
        });
    Lock lock(stream->mutex), queue_lock(stream->queue.mutex);
    auto wait_for_all = [=] {
        for (auto &point : before) point.wait();
        wait();
    };
    stream->steps.push_back({stream->queue.queued++, wait_for_all, work});
    stream->changed.notify_all();
    return {stream->shared_from_this(), ++stream->queued};
}

void drain(int device) {
    for (auto &end : ends_of([&](Stream *stream) { return stream->device == device; })) end.wait();
}

int release(void *pointer) {
    if (!pointer) return OK;
    Allocation home = find(pointer);
    if (home.address != pointer) return INVALID_VALUE;
    drain(home.device == HOST ? current : home.device);
    Lock lock(tables);
    allocations.erase(home.address);
    if (home.device != HOST) used[home.device] -= home.size, munmap(home.address, home.size);
    munmap(home.backing, home.size);
    close(home.file);
    return OK;
}

struct Event {
    int device;
    Point point;
    std::shared_ptr<Clock::time_point> time;
    void *captured_in;
};

struct IpcHandle {
    int process, file, device;
    size_t size;
    char padding[40];
};

int status_of(Stream *stream) { return sim_knobs.error[stream->device]; }

}  // namespace

#define RUNTIME(name) extern "C" int sim_cuda##name
#define DRIVER(name) extern "C" int cu##name
#define REQUIRE(condition, status) if (!(condition)) return status
#define HEALTHY(device) if (int error = (use_context(), pass_lock(device), sim_knobs.error[device].load())) return error
#define UNSAFE_IN_CAPTURE if (int error = spoil_captures()) return error

extern "C" int sim_unsupported() { return NOT_SUPPORTED; }

// Devices

RUNTIME(GetLastError)() { return OK; }
RUNTIME(DriverGetVersion)(int *version) { return *version = 13000, OK; }
RUNTIME(GetDeviceCount)(int *count) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    return *count = visible && !strcmp(visible, "0") ? 1 : DEVICES, OK;
}

RUNTIME(GetDevice)(int *device) { return *device = current, OK; }
RUNTIME(SetDevice)(int device) { return 0 <= device && device < DEVICES ? current = device, use_context(), OK : INVALID_DEVICE; }
RUNTIME(DeviceSynchronize)() { return drain(current), sim_knobs.error[current]; }

RUNTIME(DeviceGetPCIBusId)(char *text, int length, int device) {
    return snprintf(text, length, "0000:%02X:00.0", 0x1A + device), OK;
}

RUNTIME(DeviceGetAttribute)(int *value, int attribute, int) {
    enum { MAX_THREADS = 1, WARP = 10, PROCESSORS = 16, MAJOR = 75, MINOR = 76 };
    static const std::map<int, int> known{{MAX_THREADS, 1024}, {WARP, 32}, {PROCESSORS, MULTIPROCESSORS}, {MAJOR, 9}, {MINOR, 0}};
    return *value = known.count(attribute) ? known.at(attribute) : 0, OK;
}

DRIVER(Init)(unsigned) { return OK; }
DRIVER(GetExportTable)() { return NOT_SUPPORTED; }  // NVRTC asks, for its cache
DRIVER(DeviceGet)(int *out, int device) { return 0 <= device && device < DEVICES ? *out = device, OK : INVALID_DEVICE; }
DRIVER(DevicePrimaryCtxRetain)(size_t *context, int device) { return sim_knobs.uses[device]++, *context = device + 1, OK; }
DRIVER(CtxGetDevice)(int *device) { return has_context ? *device = current, OK : INVALID_CONTEXT; }
DRIVER(CtxGetCurrent)(size_t *context) { return *context = has_context ? current + 1 : 0, OK; }
DRIVER(CtxSetCurrent)(size_t context) { return count_call(), has_context = context, current = context ? context - 1 : 0, OK; }

thread_local std::vector<size_t> context_stack;
DRIVER(CtxPushCurrent_v2)(size_t context) { return cuCtxGetCurrent(&context_stack.emplace_back()), cuCtxSetCurrent(context); }

DRIVER(CtxPopCurrent_v2)(size_t *context) {
    REQUIRE(!context_stack.empty(), INVALID_CONTEXT);
    cuCtxGetCurrent(context), cuCtxSetCurrent(context_stack.back());
    return context_stack.pop_back(), OK;
}

// NVML, whose handle for a device is its bus.

extern "C" int nvmlDeviceGetHandleByPciBusId_v2(const char *address, size_t *bus) { return sscanf(address, "0000:%zx:00.0", bus) != 1; }
extern "C" int nvmlDeviceGetP2PStatus(size_t, size_t, int capability, int *status) { return *status = capability == 2 && sim_knobs.path ? 5 : 0, OK; }
extern "C" int nvmlDeviceGetTopologyCommonAncestor(size_t, size_t, int *level) { return *level = sim_knobs.path ? sim_knobs.path.load() : 50, OK; }

DRIVER(CtxEnablePeerAccess)(size_t context, unsigned) {
    REQUIRE(has_context && context, INVALID_CONTEXT);
    REQUIRE(!sim_knobs.refuse_peers, NO_PEER_ACCESS);
    return peer_access[current][context - 1].exchange(true) ? PEER_ACCESS_ENABLED : OK;
}

// Memory

RUNTIME(Malloc)(void **out, size_t size) { HEALTHY(current); UNSAFE_IN_CAPTURE; return allocate(out, size, current); }
RUNTIME(HostAlloc)(void **out, size_t size, unsigned) { HEALTHY(current); UNSAFE_IN_CAPTURE; return allocate(out, size, HOST); }
RUNTIME(Free)(void *pointer) { UNSAFE_IN_CAPTURE; return release(pointer); }
RUNTIME(FreeHost)(void *pointer) { UNSAFE_IN_CAPTURE; return release(pointer); }
RUNTIME(MemGetInfo)(size_t *free, size_t *total) { return *free = (*total = DEVICE_BYTES) - used[current], OK; }

struct PointerAttributes {
    int type, device;
    void *on_device, *on_host;
};
RUNTIME(PointerGetAttributes)(PointerAttributes *out, void *pointer) {
    Allocation home = find(pointer);
    if (!home.address) *out = {0, -2, nullptr, pointer};
    else if (home.device == HOST) *out = {1, current, pointer, pointer};
    else *out = {2, home.device, pointer, nullptr};
    return OK;
}

// A copy to pageable memory blocks until it is done. One from there returns once it has read its source.
RUNTIME(MemcpyAsync)(void *target, const void *source, size_t size, int, void *handle) {
    Stream *stream = stream_of(handle);
    HEALTHY(stream->device);
    char *to = resolve(target, size), *from = resolve(source, size);
    REQUIRE(to && from && (to + size <= from || from + size <= to), INVALID_VALUE);
    Allocation a = find(target), b = find(source);
    auto staged = a.address && !b.address ? std::make_shared<std::string>(from, size) : nullptr;
    Point copied = enqueue(stream, [=] {
        memcpy(to, staged ? staged->data() : from, size);
        sim_knobs.copies++;
        sim_knobs.host_accesses += a.device == HOST || b.device == HOST;
    });
    if (!a.address) copied.wait();
    return OK;
}

RUNTIME(Memcpy)(void *target, const void *source, size_t size, int kind) {
    if (int error = sim_cudaMemcpyAsync(target, source, size, kind, nullptr)) return error;
    return stream_of(nullptr)->end().wait(), sim_knobs.error[current];
}

RUNTIME(MemcpyPeerAsync)(void *target, int to, const void *source, int from, size_t size, void *handle) {
    REQUIRE(find(target).device == to && find(source).device == from, INVALID_VALUE);
    return sim_cudaMemcpyAsync(target, source, size, 0, handle);
}

RUNTIME(MemsetAsync)(void *target, int value, size_t size, void *handle) {
    char *to = resolve(target, size);
    REQUIRE(to, INVALID_VALUE);
    return enqueue(stream_of(handle), [=] { memset(to, value, size); }), OK;
}

RUNTIME(IpcGetMemHandle)(IpcHandle *out, void *pointer) {
    Allocation home = find(pointer);
    REQUIRE(home.device != HOST, INVALID_VALUE);
    return *out = {getpid(), home.file, home.device, home.size, {}}, OK;
}

DRIVER(IpcOpenMemHandle_v2)(void **out, IpcHandle handle, unsigned) {
    REQUIRE(has_context && handle.process != getpid(), INVALID_CONTEXT);
    REQUIRE(!sim_knobs.refuse_ipc, INVALID_HANDLE);
    REQUIRE(handle.device == current || !sim_knobs.refuse_peers, NO_PEER_ACCESS);
    std::string path = "/proc/" + std::to_string(handle.process) + "/fd/" + std::to_string(handle.file);
    int file = open(path.c_str(), O_RDWR | O_CLOEXEC);
    return file < 0 ? INVALID_HANDLE : map(out, file, handle.size, current, handle.device);
}

DRIVER(IpcCloseMemHandle)(void *pointer) { return release(pointer); }

// GPUDirect. A dma-buf is the file behind an allocation, and an adapter's writes need flushing.

DRIVER(DeviceGetAttribute)(int *value, int attribute, int) { return *value = attribute == 117 || attribute == 124, OK; }
DRIVER(FlushGPUDirectRDMAWrites)(int, int) { return has_context ? sim_knobs.flushes++, OK : INVALID_CONTEXT; }

DRIVER(MemGetHandleForAddressRange)(int *file, char *pointer, size_t size, int, unsigned long long) {
    REQUIRE(has_context, INVALID_CONTEXT);
    Allocation home = find(pointer);
    REQUIRE(home.address == pointer && home.device == current && size <= home.size && size % 4096 == 0, INVALID_VALUE);
    return *file = dup(home.file), OK;
}

// Streams and events

RUNTIME(StreamCreateWithPriority)(Stream **out, unsigned non_blocking, int priority) {
    HEALTHY(current);
    Lock lock(tables);
    return *out = start_stream(!non_blocking, std::clamp(priority, GREATEST_PRIORITY, 0)), OK;
}

RUNTIME(StreamCreateWithFlags)(Stream **out, unsigned flags) { return sim_cudaStreamCreateWithPriority(out, flags, 0); }
RUNTIME(StreamCreate)(Stream **out) { return sim_cudaStreamCreateWithFlags(out, 0); }

RUNTIME(StreamDestroy)(Stream *stream) {
    auto kept = stream->shared_from_this();
    pass_lock(stream->device);
    Lock outer(tables), inner(stream->mutex);
    stream->queue.streams--;
    stream->destroyed = true;
    stream->changed.notify_all();
    return streams.erase(stream), OK;
}

RUNTIME(StreamGetFlags)(void *handle, unsigned *flags) { return *flags = !stream_of(handle)->blocking, OK; }
RUNTIME(StreamIsCapturing)(void *handle, int *capturing) { return pass_lock(current), *capturing = is_capturing(handle), OK; }
RUNTIME(StreamQuery)(void *handle) { return stream_of(handle)->end().passed() ? status_of(stream_of(handle)) : NOT_READY; }
RUNTIME(StreamSynchronize)(void *handle) { return enqueue(stream_of(handle), [] {}).wait(), status_of(stream_of(handle)); }

RUNTIME(StreamWaitEvent)(void *handle, Event *event, unsigned) {
    return enqueue(stream_of(handle), [] {}, [point = event->point] { point.wait(); }), OK;
}

// Tests hold a stream with this, on a GPU too: it waits until a word of pinned memory reaches `value`.
DRIVER(StreamWaitValue32_v2)(void *handle, volatile unsigned *word, unsigned value, unsigned) {
    Stream *stream = stream_of(handle);
    return enqueue(stream, [] {}, [=] { while (*word < value && !status_of(stream)) usleep(300); }), OK;
}

RUNTIME(StreamBeginCapture)(void *handle, int mode) {
    Lock lock(tables);
    return captures[handle] = {mode, std::this_thread::get_id(), false}, OK;
}

RUNTIME(StreamEndCapture)(void *handle, void **graph) {
    Lock lock(tables);
    return *graph = handle, captures.extract(handle).mapped().is_spoiled ? CAPTURE_INVALIDATED : OK;
}

RUNTIME(GraphDestroy)(void *) { return OK; }

RUNTIME(EventCreateWithFlags)(Event **out, unsigned) {
    HEALTHY(current);
    return sim_knobs.events_made++, *out = new Event{current, {}, {}, nullptr}, OK;
}

RUNTIME(EventDestroy)(Event *event) { return use_context(), pass_lock(event->device), delete event, OK; }

RUNTIME(EventSynchronize)(Event *event) {
    UNSAFE_IN_CAPTURE;
    REQUIRE(!event->captured_in, CAPTURED_EVENT);
    return Point(event->point).wait(), sim_knobs.error[event->device];
}

RUNTIME(EventQuery)(Event *event) {
    UNSAFE_IN_CAPTURE;
    REQUIRE(!event->captured_in, CAPTURED_EVENT);
    bool passed = event->point.passed();
    HEALTHY(event->device);
    return passed ? OK : NOT_READY;
}

RUNTIME(EventRecord)(Event *event, void *handle) {
    Stream *stream = stream_of(handle);
    HEALTHY(stream->device);
    REQUIRE(stream->device == event->device, INVALID_HANDLE);
    if ((event->captured_in = is_capturing(handle) ? handle : nullptr)) return OK;
    auto time = event->time = std::make_shared<Clock::time_point>();
    sim_knobs.events_recorded++;
    return event->point = enqueue(stream, [time] { *time = Clock::now(); }), OK;
}

// The driver's forms of these make no context: they need one.
#define IN_CONTEXT(call) { return has_context ? call : INVALID_CONTEXT; }
DRIVER(CtxGetStreamPriorityRange)(int *least, int *greatest) IN_CONTEXT((*least = 0, *greatest = GREATEST_PRIORITY, OK))
DRIVER(StreamCreateWithPriority)(Stream **out, unsigned flags, int priority) IN_CONTEXT(sim_cudaStreamCreateWithPriority(out, flags, priority))
DRIVER(StreamGetPriority)(void *handle, int *priority) IN_CONTEXT((*priority = stream_of(handle)->priority, OK))
DRIVER(StreamDestroy_v2)(Stream *stream) { return sim_cudaStreamDestroy(stream); }
DRIVER(StreamIsCapturing)(void *handle, int *capturing) IN_CONTEXT(sim_cudaStreamIsCapturing(handle, capturing))
DRIVER(EventCreate)(Event **out, unsigned flags) IN_CONTEXT(sim_cudaEventCreateWithFlags(out, flags))
DRIVER(EventRecord)(Event *event, void *handle) IN_CONTEXT(sim_cudaEventRecord(event, handle))
DRIVER(EventQuery)(Event *event) IN_CONTEXT(sim_cudaEventQuery(event))
DRIVER(EventSynchronize)(Event *event) IN_CONTEXT(sim_cudaEventSynchronize(event))
DRIVER(ThreadExchangeStreamCaptureMode)(int *mode) { return std::swap(*mode, capture_mode), OK; }

RUNTIME(EventElapsedTime)(float *milliseconds, Event *start, Event *end) {
    return *milliseconds = std::chrono::duration<float, std::milli>(*end->time - *start->time).count(), OK;
}

// Kernels. A module's image is the path of a library that the host's compiler made from its source.

DRIVER(GetErrorName)(int status, const char **name) {
    return *name = status == ILLEGAL_ADDRESS ? "CUDA_ERROR_ILLEGAL_ADDRESS" : "CUDA_ERROR_SIMULATED", OK;
}

DRIVER(GetErrorString)(int, const char **text) { return *text = "an error of the simulated driver", OK; }

DRIVER(ModuleLoadData)(void **out, const char *path) {
    REQUIRE(has_context, INVALID_CONTEXT);
    std::unique_lock lock(device_locks[current]);
    sim_knobs.loading++, drain(current), sim_knobs.loading--;
    return (*out = dlopen(path, RTLD_NOW)) ? OK : INVALID_IMAGE;
}

DRIVER(ModuleUnload)(void *) { return OK; }

struct Function {
    const SimulatedKernel *kernel;
    int device;
};
DRIVER(ModuleGetFunction)(Function **out, void *module, const char *name) {
    auto kernel = (const SimulatedKernel *)dlsym(module, (std::string("simulated_") + name).c_str());
    return kernel ? *out = new Function{kernel, current}, OK : NOT_FOUND;
}

DRIVER(LaunchKernel)(Function *function, unsigned blocks, unsigned grid_y, unsigned grid_z, unsigned threads,
                     unsigned block_y, unsigned block_z, unsigned, void *handle, void **arguments, void **) {
    Stream *stream = stream_of(handle);
    REQUIRE(has_context, INVALID_CONTEXT);
    int device = current, fault = sim_knobs.fail_launches.exchange(0) ? ILLEGAL_ADDRESS : OK;
    HEALTHY(device);
    REQUIRE(blocks && threads && threads <= 1024 && grid_y * grid_z * block_y * block_z == 1, INVALID_VALUE);
    REQUIRE(stream->device == device && function->device == device, INVALID_HANDLE);
    const SimulatedKernel *kernel = function->kernel;
    std::vector<std::vector<char>> values;
    bool touches_host = false, is_remote = false;
    auto translate = [&](char *&pointer, size_t alignment) {
        Allocation home = find(pointer);
        touches_host |= home.device == HOST;
        is_remote |= home.owner != HOST && home.owner != device;
        bool reachable = home.device == HOST || home.device == device || peer_access[device][home.device];
        if (!home.address || !reachable) fault = ILLEGAL_ADDRESS;
        if ((size_t)pointer % alignment) fault = MISALIGNED_ADDRESS;
        pointer = resolve(pointer, 0);
    };
    for (int i = 0; i < kernel->count; i++) {
        auto &value = values.emplace_back((char *)arguments[i], (char *)arguments[i] + kernel->sizes[i]);
        char **words = (char **)value.data();
        if (kernel->alignments[i] && *words) translate(*words, kernel->alignments[i]);
        // In a struct, whatever points into an allocation is taken for a pointer.
        for (size_t word = 0; value.size() > sizeof *words && word < value.size() / sizeof *words; word++)
            if (find(words[word]).address) translate(words[word], 1);
    }
    enqueue(stream, [=]() mutable {
        if (fault) return void(sim_knobs.error[device] = fault);
        std::vector<void *> pointers;
        for (auto &value : values) pointers.push_back(value.data());
        kernel->run(pointers.data(), blocks, threads, MULTIPROCESSORS);
        sim_knobs.remote_loads += is_remote;
        sim_knobs.launches++;
        sim_knobs.host_accesses += touches_host;
    });
    return OK;
}
