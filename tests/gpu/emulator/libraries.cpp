// A stand-in for the parts of libcuda, NVRTC and cuBLAS that Hilt calls, so that the CUDA back end and its
// kernels can run without a GPU. It shows that they agree with this reading of NVIDIA's documentation, and no
// more.
//
// It is as lazy as CUDA may be: work in a stream is done only when something waits for it, so that a missing
// wait gives a wrong result. A call without a current context, or past the end of a block, fails.
#include <dlfcn.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <fstream>
#include <functional>
#include <iterator>
#include <map>
#include <mutex>
#include <string>
#include <vector>

namespace {

enum Status { SUCCESS, INVALID_VALUE, OUT_OF_MEMORY, INVALID_IMAGE = 200, INVALID_CONTEXT, NOT_READY = 600 };
constexpr size_t PAGE = 4096, THREADS = 256, MEMORY = size_t(1) << 30;

struct Stream {
  std::deque<std::function<void()>> work;
  size_t done = 0;

  size_t end() const { return done + work.size(); }
  void run_until(size_t point) {
    for (; done < point; done++, work.pop_front()) work.front()();
  }
};

struct Event {
  Stream* stream = nullptr;
  size_t point = 0;
  bool asked = false;
};

std::mutex mutex;
std::deque<Stream> streams(1);
std::map<char*, size_t> blocks, pinned;
size_t used;
thread_local int contexts;

int setting(const char* name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }

// While a fault is set, every call fails with it, as on a device that was lost.
#define ENTER \
  std::lock_guard<std::mutex> guard(mutex); \
  if (getenv("EMULATED_FAULT")) return setting("EMULATED_FAULT", 0); \
  if (!contexts) return INVALID_CONTEXT

// The numbers 0, 1 and 2 are the default streams.
Stream& find(Stream* stream) { return uintptr_t(stream) <= 2 ? streams[0] : *stream; }

bool holds(const std::map<char*, size_t>& all, const void* start, size_t bytes) {
  auto next = all.upper_bound((char*)start);
  return next != all.begin() && (char*)start + bytes <= std::prev(next)->first + std::prev(next)->second;
}

int copy(void* to, const void* from, size_t bytes, Stream* stream, bool valid) {
  if (valid) find(stream).work.push_back([=] { memcpy(to, from, bytes); });
  return valid ? SUCCESS : INVALID_VALUE;
}

std::string temporary(const std::string& contents) {
  char path[] = "/tmp/hilt-emulator-XXXXXX";
  close(mkstemp(path));
  std::ofstream(path) << contents;
  return path;
}

std::string take(const std::string& path) {
  std::ifstream file(path);
  unlink(path.c_str());
  return {std::istreambuf_iterator<char>(file), {}};
}

// Each thread of a workgroup is a fibre, which runs until it reaches a barrier or ends.
struct Index {
  unsigned x, y;
};
ucontext_t scheduler, fibres[THREADS];
char stacks[THREADS][32 << 10];
bool ended[THREADS];
unsigned running;
std::function<void()> entry;

void run_fibres(Index* thread) {
  for (unsigned at = 0; at < THREADS; at++) {
    getcontext(&fibres[at]);
    fibres[at].uc_stack = {stacks[at], 0, sizeof stacks[at]};
    fibres[at].uc_link = &scheduler;
    ended[at] = false;
    makecontext(&fibres[at], [] { entry(), ended[running] = true; }, 0);
  }
  while (!ended[0]) {
    for (running = 0; running < THREADS; running++) thread->x = running, swapcontext(&scheduler, &fibres[running]);
    for (bool own : ended) {
      if (own != ended[0]) abort();  // Only some threads have reached a barrier.
    }
  }
}

struct Program {
  std::string source, log, image;
};

template <class T>
int gemm(Stream* stream, int turn_a, int turn_b, int m, int n, int k, T alpha, const T* a, int lda, long long step_a,
         const T* b, int ldb, long long step_b, T beta, T* c, int ldc, long long step_c, int batch) {
  ENTER;
  if (lda < (turn_a ? k : m) || ldb < (turn_b ? n : k) || ldc < m) return 7;
  find(stream).work.push_back([=] {
    for (long at = 0; at < batch; at++) {
      for (long column = 0; column < n; column++) {
        for (long row = 0; row < m; row++) {
          T sum = 0, &result = c[at * step_c + row + column * ldc];
          for (long inner = 0; inner < k; inner++) {
            sum += a[at * step_a + (turn_a ? inner + row * lda : row + inner * lda)] *
                   b[at * step_b + (turn_b ? column + inner * ldb : inner + column * ldb)];
          }
          result = alpha * sum + (beta ? beta * result : 0);
        }
      }
    }
  });
  return SUCCESS;
}

}  // namespace

extern "C" {

int cuInit(unsigned) { return SUCCESS; }
int cuDriverGetVersion(int* version) { return *version = setting("EMULATED_DRIVER", 13000), SUCCESS; }
int cuDeviceGetCount(int* count) { return *count = 1, SUCCESS; }
int cuDeviceGet(int* device, int index) { return *device = index, SUCCESS; }
int cuDeviceGetName(char* name, int size, int) { return snprintf(name, size, "A stand-in"), SUCCESS; }
int cuDeviceGetAttribute(int* value, int attribute, int) { return *value = attribute == 75 ? 9 : 0, SUCCESS; }
int cuDeviceTotalMem_v2(size_t* bytes, int) { return *bytes = MEMORY, SUCCESS; }
int cuDevicePrimaryCtxRetain(void** context, int) { return *context = &streams, SUCCESS; }
int cuCtxPushCurrent_v2(void* context) { return context == &streams ? contexts++, SUCCESS : INVALID_CONTEXT; }
int cuCtxPopCurrent_v2(void**) { return contexts--, SUCCESS; }

int cuCtxSynchronize() {
  ENTER;
  for (Stream& stream : streams) stream.run_until(stream.end());
  return SUCCESS;
}

int cuStreamCreate(Stream** stream, unsigned) {
  ENTER;
  return *stream = &streams.emplace_back(), SUCCESS;
}

int cuStreamSynchronize(Stream* stream) {
  ENTER;
  return find(stream).run_until(find(stream).end()), SUCCESS;
}

int cuStreamWaitEvent(Stream* stream, Event* event, unsigned) {
  ENTER;
  if (event->stream && event->stream != &find(stream)) {
    find(stream).work.push_back([then = *event] { then.stream->run_until(then.point); });
  }
  return SUCCESS;
}

int cuEventCreate(Event** event, unsigned) {
  ENTER;
  return *event = new Event, SUCCESS;
}

int cuEventDestroy_v2(Event* event) {
  ENTER;
  return delete event, SUCCESS;
}

int cuEventRecord(Event* event, Stream* stream) {
  ENTER;
  return *event = {&find(stream), find(stream).end()}, SUCCESS;
}

int cuEventQuery(Event* event) {
  ENTER;
  if (!event->stream) return SUCCESS;
  if (!event->asked) return event->asked = true, NOT_READY;
  return event->stream->run_until(event->point), SUCCESS;
}

// A block ends where an unreadable page starts, and does not start as zeros.
int cuMemAlloc_v2(char** block, size_t bytes) {
  ENTER;
  if (!bytes) return INVALID_VALUE;
  if (used + bytes > MEMORY) return OUT_OF_MEMORY;
  size_t mapped = (bytes + PAGE - 1) / PAGE * PAGE;
  char* start = (char*)mmap(nullptr, mapped + PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  mprotect(start + mapped, PAGE, PROT_NONE);
  *block = (char*)memset(start + mapped - bytes, 0x5a, std::min(bytes, size_t(1) << 20));
  used += blocks[*block] = bytes;
  return SUCCESS;
}

int cuMemFree_v2(char* block) {
  ENTER;
  if (!blocks.count(block)) return INVALID_VALUE;
  size_t bytes = blocks[block], early = uintptr_t(block) % PAGE;
  munmap(block - early, early + bytes + PAGE);
  return used -= bytes, blocks.erase(block), SUCCESS;
}

int cuMemHostAlloc(char** block, size_t bytes, unsigned) {
  ENTER;
  return *block = (char*)malloc(bytes), pinned[*block] = bytes, SUCCESS;
}

int cuMemcpyHtoDAsync_v2(void* to, const void* from, size_t bytes, Stream* stream) {
  ENTER;
  return copy(to, from, bytes, stream, holds(blocks, to, bytes) && holds(pinned, from, bytes));
}

int cuMemcpyDtoHAsync_v2(void* to, const void* from, size_t bytes, Stream* stream) {
  ENTER;
  return copy(to, from, bytes, stream, holds(pinned, to, bytes) && holds(blocks, from, bytes));
}

int cuMemcpyDtoDAsync_v2(void* to, const void* from, size_t bytes, Stream* stream) {
  ENTER;
  return copy(to, from, bytes, stream, holds(blocks, to, bytes) && holds(blocks, from, bytes));
}

// An image is its size, and then a shared object.
int cuModuleLoadData(void** module, const char* image) {
  ENTER;
  size_t size;
  memcpy(&size, image, sizeof size);
  std::string path = temporary({image + sizeof size, size});
  *module = dlopen(path.c_str(), RTLD_NOW);
  unlink(path.c_str());
  return *module ? SUCCESS : INVALID_IMAGE;
}

int cuModuleGetFunction(void** function, void* module, const char* name) {
  ENTER;
  return *function = module, dlsym(module, name) ? SUCCESS : INVALID_VALUE;
}

int cuLaunchKernel(void* module, unsigned columns, unsigned rows, unsigned layers, unsigned x, unsigned y, unsigned z,
                   unsigned, Stream* stream, char** arguments, void**) {
  ENTER;
  size_t size = *(size_t*)dlsym(module, "argument_size");
  if (!columns || !rows || rows > 65535 || layers != 1 || x != THREADS || y * z != 1 || size > 4096) {
    return INVALID_VALUE;
  }
  find(stream).work.push_back([=, argument = std::vector<char>(arguments[0], arguments[0] + size)] {
    auto call = (void (*)(const void*))dlsym(module, "call");
    auto group = (Index*)dlsym(module, "blockIdx"), thread = (Index*)dlsym(module, "threadIdx");
    *(void (**)())dlsym(module, "barrier") = [] { swapcontext(&fibres[running], &scheduler); };
    bool has_barriers = *(bool*)dlsym(module, "has_barriers");
    entry = [&] { call(argument.data()); };
    for (group->y = 0; group->y < rows; group->y++) {
      for (group->x = 0; group->x < columns; group->x++) {
        if (has_barriers) run_fibres(thread);
        else for (thread->x = 0; thread->x < THREADS; thread->x++) call(argument.data());
      }
    }
  });
  return SUCCESS;
}

int nvrtcVersion(int* major, int* minor) { return *major = 13, *minor = 0, SUCCESS; }
int nvrtcCreateProgram(Program** program, const char* source) { return *program = new Program{source}, SUCCESS; }
int nvrtcDestroyProgram(Program** program) { return delete *program, SUCCESS; }
int nvrtcGetProgramLogSize(Program* program, size_t* size) { return *size = program->log.size() + 1, SUCCESS; }
int nvrtcGetProgramLog(Program* program, char* log) { return strcpy(log, program->log.c_str()), SUCCESS; }
int nvrtcGetCUBINSize(Program* program, size_t* size) { return *size = program->image.size(), SUCCESS; }
int nvrtcGetCUBIN(Program* program, char* image) { return program->image.copy(image, -1), SUCCESS; }

// Undefined behaviour in a kernel, such as the overflow of a signed integer, ends the process.
int nvrtcCompileProgram(Program* program, int, char**) {
  bool has_barriers = program->source.find("workgroupBarrier();") != std::string::npos;
  std::string source = temporary(program->source + R"(extern "C" {
    unsigned long argument_size = sizeof(of_hilt::Parameters);
    void call(const void* argument) { of_hilt::hilt(*(const of_hilt::Parameters*)argument); }
    bool has_barriers = )" + std::to_string(has_barriers) + "; }");
  std::string object = temporary(""), log = temporary("");
  std::string command = "c++ -x c++ -std=c++17 -w -O1 -ffp-contract=off -fPIC -shared -nostdlib -include " DEVICE_HEADER
                        " -fsanitize=signed-integer-overflow,shift-exponent,integer-divide-by-zero,bounds"
                        ",float-cast-overflow -fsanitize-undefined-trap-on-error " +
                        source + " -lm -o " + object + " 2>" + log;
  bool failed = system(command.c_str());
  take(source), program->log = take(log), program->image = take(object);
  size_t size = program->image.size();
  program->image.insert(0, (char*)&size, sizeof size);
  return failed ? 6 : SUCCESS;
}

int cublasCreate_v2(Stream*** handle) {
  ENTER;
  return *handle = new Stream*(), SUCCESS;
}

int cublasSetStream_v2(Stream** handle, Stream* stream) { return *handle = stream, SUCCESS; }

#define GEMM(name, T) \
  int name(Stream** handle, int turn_a, int turn_b, int m, int n, int k, const T* alpha, const T* a, int lda, \
           long long step_a, const T* b, int ldb, long long step_b, const T* beta, T* c, int ldc, long long step_c, \
           int batch) { \
    return gemm(*handle, turn_a, turn_b, m, n, k, *alpha, a, lda, step_a, b, ldb, step_b, *beta, c, ldc, step_c, batch); \
  }
GEMM(cublasSgemmStridedBatched, float)
GEMM(cublasDgemmStridedBatched, double)
}
