// A program that knows only NCCL's C API and the CUDA driver's. CI links it to libsymgpu_nccl.so and the stand-in driver.
#define _GNU_SOURCE
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

typedef void *Comm, *Stream, *Pointer;
typedef struct { char bytes[128]; } Id;
typedef struct { size_t size; unsigned magic, version; int blocking; } Config;
enum { INVALID_ARGUMENT = 4, INVALID_USAGE = 5, REMOTE_ERROR = 6, IN_PROGRESS = 7 };
enum { INT32 = 2, SUM = 0, MAX = 2, AVERAGE = 4 };

int cuInit(unsigned), cuDevicePrimaryCtxRetain(void**, int), cuCtxSetCurrent(void*), cuStreamQuery(Stream);
int cuMemAlloc_v2(Pointer*, size_t), cuMemHostAlloc(void**, size_t, unsigned), cuMemcpyAsync(Pointer, Pointer, size_t, Stream);
int cuStreamCreateWithPriority(Stream*, unsigned, int), cuStreamBeginCapture_v2(Stream, int), cuStreamEndCapture(Stream, void**);
int cuGraphInstantiateWithFlags(void**, void*, uint64_t), cuGraphLaunch(void*, Stream);

int ncclGetUniqueId(Id*), ncclCommInitRank(Comm*, int, Id, int), ncclCommInitRankConfig(Comm*, int, Id, int, Config*);
int ncclCommInitAll(Comm*, int, const int*), ncclCommSplit(Comm, int, int, Comm*, Config*), ncclCommDestroy(Comm);
int ncclCommShrink(Comm, int*, int, Comm*, Config*, int), ncclCommAbort(Comm), ncclCommGetAsyncError(Comm, int*);
int ncclCommCount(Comm, int*), ncclCommUserRank(Comm, int*), ncclCommCuDevice(Comm, int*), ncclGroupStart(void), ncclGroupEnd(void);
int ncclCommSuspend(Comm, int), ncclCommResume(Comm);
int ncclMemAlloc(Pointer*, size_t), ncclMemFree(Pointer), ncclDevCommCreate(Comm, void*, void*);
int ncclCommWindowRegister(Comm, Pointer, size_t, void**, int), ncclCommWindowDeregister(Comm, void*);
int ncclAllReduce(Pointer, Pointer, size_t, int, int, Comm, Stream), ncclReduce(Pointer, Pointer, size_t, int, int, int, Comm, Stream);
int ncclReduceScatter(Pointer, Pointer, size_t, int, int, Comm, Stream), ncclAllGather(Pointer, Pointer, size_t, int, Comm, Stream);
int ncclBroadcast(Pointer, Pointer, size_t, int, int, Comm, Stream), ncclAlltoAll(Pointer, Pointer, size_t, int, Comm, Stream);
int ncclGather(Pointer, Pointer, size_t, int, int, Comm, Stream), ncclScatter(Pointer, Pointer, size_t, int, int, Comm, Stream);
int ncclSend(Pointer, size_t, int, int, Comm, Stream), ncclRecv(Pointer, size_t, int, int, Comm, Stream);
const char* ncclGetLastError(Comm);

#define EXPECT(got, wanted)                                                                                         \
  do {                                                                                                              \
    long got_ = (got), wanted_ = (wanted);                                                                          \
    if (got_ != wanted_) {                                                                                          \
      fprintf(stderr, "line %d: %s is %ld, not %ld (%s)\n", __LINE__, #got, got_, wanted_, ncclGetLastError(NULL)); \
      exit(1);                                                                                                      \
    }                                                                                                               \
  } while (0)
#define OK(call) EXPECT(call, 0)
#define FAILS(call, status, words) do { EXPECT(call, status); EXPECT(strstr(ncclGetLastError(NULL), words) != NULL, 1); } while (0)
#define EACH(r) for (int r = 0; r < N; r++)
#define GROUP(call) do { OK(ncclGroupStart()); EACH(r) OK(call); OK(ncclGroupEnd()); } while (0)

enum { N = 8, PIECE = 40, ALL = N * PIECE };
static struct { Comm comm; Stream stream; int *in, *out, *host; } rank[N];

static int devices = N;

static void use_device(int r) {
  void* context;
  OK(cuInit(0));
  OK(cuDevicePrimaryCtxRetain(&context, r % devices));
  OK(cuCtxSetCurrent(context));
}

static int value(int r, int index) { return (r + 1) * 1000 + index * 7; }

static void finish(int r) {
  use_device(r);
  for (int status; (status = cuStreamQuery(rank[r].stream)); usleep(200)) EXPECT(status, 600);
}

static void reset(int r) {
  finish(r);
  for (int i = 0; i < ALL; i++) rank[r].host[i] = value(r, i);
  OK(cuMemcpyAsync(rank[r].in, rank[r].host, 4 * ALL, rank[r].stream));
  OK(cuMemcpyAsync(rank[r].out, rank[r].host, 4 * ALL, rank[r].stream));
}

static void prepare(int r) {
  use_device(r);
  OK(cuStreamCreateWithPriority(&rank[r].stream, 1, 0));
  OK(ncclMemAlloc((Pointer*)&rank[r].in, 4 * ALL));
  OK(cuMemAlloc_v2((Pointer*)&rank[r].out, 4 * ALL));
  OK(cuMemHostAlloc((void**)&rank[r].host, 4 * ALL, 3));
  reset(r);
}

static int* fetch(int r, int* buffer) {
  use_device(r);
  OK(cuMemcpyAsync(rank[r].host, buffer, 4 * ALL, rank[r].stream));
  finish(r);
  return rank[r].host;
}

// Element i of `buffer` on each rank r that `where` holds for.
#define CHECK(where, buffer, count, wanted)                    \
  do {                                                         \
    EACH(r) if (where) {                                       \
      int* got = fetch(r, rank[r].buffer);                     \
      for (int i = 0; i < (count); i++) EXPECT(got[i], wanted); \
    }                                                          \
    EACH(r) reset(r);                                          \
  } while (0)
#define ON(r) rank[r].comm, rank[r].stream

static int sum(int index) { return 1000 * N * (N + 1) / 2 + N * index * 7; }

static void collectives(void) {
  GROUP(ncclAllReduce(rank[r].in, rank[r].out, ALL, INT32, SUM, ON(r)));
  CHECK(1, out, ALL, sum(i));
  GROUP(ncclAllReduce(rank[r].in, rank[r].in, ALL, INT32, AVERAGE, ON(r)));
  CHECK(1, in, ALL, sum(i) / N);
  GROUP(ncclReduce(rank[r].in, r == 3 ? rank[r].out : NULL, ALL, INT32, MAX, 3, ON(r)));
  CHECK(1, out, ALL, value(r == 3 ? N - 1 : r, i));
  GROUP(ncclBroadcast(r == 5 ? rank[r].in : NULL, rank[r].out, ALL, INT32, 5, ON(r)));
  CHECK(1, out, ALL, value(5, i));
  GROUP(ncclAllGather(r % 2 ? rank[r].in + r * PIECE : rank[r].out + r * PIECE, rank[r].out, PIECE, INT32, ON(r)));
  CHECK(1, out, ALL, value(i / PIECE, i));
  GROUP(ncclReduceScatter(rank[r].in, rank[r].in + r * PIECE, PIECE, INT32, SUM, ON(r)));
  CHECK(1, in, ALL, i / PIECE == r ? sum(i) : value(r, i));
  GROUP(ncclAlltoAll(rank[r].in, rank[r].out, PIECE, INT32, ON(r)));
  CHECK(1, out, ALL, value(i / PIECE, r * PIECE + i % PIECE));
  GROUP(ncclGather(rank[r].out + r * PIECE, r == 2 ? rank[r].out : NULL, PIECE, INT32, 2, ON(r)));
  CHECK(r == 2, out, ALL, value(i / PIECE, i));
  GROUP(ncclScatter(r == 1 ? rank[r].in : NULL, rank[r].out, PIECE, INT32, 1, ON(r)));
  CHECK(1, out, PIECE, value(1, r * PIECE + i));

  // A ring in nested groups, with the receives first.
  OK(ncclGroupStart());
  GROUP(ncclRecv(rank[r].out, ALL, INT32, (r + N - 1) % N, ON(r)));
  GROUP(ncclSend(rank[r].in, ALL, INT32, (r + 1) % N, ON(r)));
  OK(ncclGroupEnd());
  CHECK(1, out, ALL, value((r + N - 1) % N, i));
}

static void windows(void) {
  void* window[N];
  GROUP(ncclCommWindowRegister(rank[r].comm, rank[r].in, 4 * ALL, &window[r], 1));
  GROUP(ncclAllReduce(rank[r].in, rank[r].in, ALL, INT32, SUM, ON(r)));
  CHECK(1, in, ALL, sum(i));
  GROUP(ncclCommWindowDeregister(rank[r].comm, window[r]));
  FAILS(ncclCommWindowDeregister(rank[0].comm, window[0]), INVALID_ARGUMENT, "no window");
}

static void capture(void) {
  void *graph, *executable[N];
  EACH(r) {
    finish(r);
    OK(cuStreamBeginCapture_v2(rank[r].stream, 0));
    OK(ncclAllReduce(rank[r].in, rank[r].out, ALL, INT32, SUM, ON(r)));
    OK(cuStreamEndCapture(rank[r].stream, &graph));
    OK(cuGraphInstantiateWithFlags(&executable[r], graph, 0));
  }
  for (int round = 0; round < 2; round++) {
    EACH(r) {
      use_device(r);
      OK(cuGraphLaunch(executable[r], rank[r].stream));
    }
    CHECK(1, out, ALL, sum(i));
    // The graphs outlive a suspension.
    GROUP(ncclCommSuspend(rank[r].comm, 1));
    FAILS(ncclAllReduce(rank[0].in, rank[0].out, ALL, INT32, SUM, ON(0)), INVALID_USAGE, "asleep");
    GROUP(ncclCommResume(rank[r].comm));
  }
}

static void split(void) {
  Comm part[N];
  int number;
  GROUP(ncclCommSplit(rank[r].comm, r < 3 ? 7 : -1, -r, &part[r], NULL));
  EACH(r) EXPECT(part[r] != NULL, r < 3);
  OK(ncclCommUserRank(part[0], &number));
  EXPECT(number, 2);
  for (int r = 0; r < 3; r++) OK(ncclAllReduce(rank[r].in, rank[r].out, ALL, INT32, MAX, part[r], rank[r].stream));
  CHECK(r < 3, out, ALL, value(2, i));
  EACH(r) OK(ncclCommDestroy(part[r]));
  FAILS(ncclCommCount(part[0], &number), INVALID_ARGUMENT, "no communicator");
}

static int settled(Comm comm, int pending) {
  int status;
  for (;; usleep(1000)) {
    OK(ncclCommGetAsyncError(comm, &status));
    if (status != pending) return status;
  }
}

static void mistakes(void) {
  Id id = {{0}};
  Comm comm;
  FAILS(ncclGroupEnd(), INVALID_USAGE, "no group");
  FAILS(ncclCommInitRank(&comm, 1, id, 0), INVALID_ARGUMENT, "ncclGetUniqueId");
  OK(ncclGetUniqueId(&id));
  FAILS(ncclCommInitRank(&comm, 2, id, 2), INVALID_ARGUMENT, "no rank 2");
  FAILS(ncclCommInitRank(NULL, 1, id, 0), INVALID_ARGUMENT, "null");
  id.bytes[30] ^= 1;
  FAILS(ncclCommInitRank(&comm, 2, id, 0), INVALID_USAGE, "another machine");
  FAILS(ncclAllReduce(rank[0].in, rank[0].out, 1, INT32, SUM, NULL, NULL), INVALID_ARGUMENT, "no communicator");
  FAILS(ncclAllReduce(NULL, rank[0].out, 1, INT32, SUM, ON(0)), INVALID_ARGUMENT, "device pointer");
  FAILS(ncclAllReduce(rank[0].in, rank[0].out, 1, 99, SUM, ON(0)), INVALID_ARGUMENT, "ncclDataType_t");
  FAILS(ncclAllReduce(rank[0].in, rank[0].out, SIZE_MAX, INT32, SUM, ON(0)), INVALID_ARGUMENT, "count");
  FAILS(ncclSend(rank[0].in, 1, INT32, -1, ON(0)), INVALID_ARGUMENT, "no rank -1");
  FAILS(ncclMemFree(rank[0].out), INVALID_ARGUMENT, "ncclMemAlloc");
  FAILS(ncclDevCommCreate(rank[0].comm, NULL, NULL), INVALID_USAGE, "device API");

  // An abort ends a call that nobody else makes.
  OK(ncclAllReduce(rank[0].in, rank[0].out, ALL, INT32, SUM, ON(0)));
  OK(ncclCommAbort(rank[0].comm));
  finish(0);
  FAILS(settled(rank[1].comm, 0), REMOTE_ERROR, "rank 0 aborted");
}

static void one_thread(void) {
  Comm comms[N];
  int ordinals[N], device;
  EACH(r) ordinals[r] = r % devices;
  EACH(r) prepare(r);
  OK(ncclCommInitAll(comms, N, ordinals));
  EACH(r) rank[r].comm = comms[r];
  OK(ncclCommCuDevice(comms[5], &device));
  EXPECT(device, 5 % devices);
  collectives();
  windows();
  capture();
  split();
  mistakes();
  for (int r = 1; r < N; r++) OK(ncclCommDestroy(comms[r]));
}

// Three processes that do not block, on the legacy and the per-thread stream. Rank 2 is killed, and the others go on.
static void process(int r, Id id) {
  Config config = {sizeof config, 0xcafebeef, 22809, 0};
  Comm rest;
  prepare(r);
  finish(r);
  rank[r].stream = (Stream)(uintptr_t)(r ? 2 : 0);
  EXPECT(ncclCommInitRankConfig(&rank[r].comm, 3, id, r, &config), IN_PROGRESS);
  OK(settled(rank[r].comm, IN_PROGRESS));
  OK(ncclAllReduce(rank[r].in, rank[r].out, ALL, INT32, MAX, ON(r)));
  EXPECT(fetch(r, rank[r].out)[9], value(2, 9));
  // Once this message has come, the others have their results.
  if (r == 2) {
    for (int peer = 0; peer < 2; peer++) OK(ncclRecv(rank[r].out, 1, INT32, peer, ON(r)));
    finish(r);
    raise(SIGKILL);
  }
  OK(ncclGroupStart());
  OK(ncclSend(rank[r].in, 1, INT32, 2, ON(r)));
  OK(ncclGroupEnd());
  FAILS(settled(rank[r].comm, 0), REMOTE_ERROR, "rank 2");
  EXPECT(ncclCommShrink(rank[r].comm, (int[]){2}, 1, &rest, NULL, 1), IN_PROGRESS);
  OK(settled(rest, IN_PROGRESS));
  OK(ncclAllReduce(rank[r].in, rank[r].out, ALL, INT32, MAX, rest, rank[r].stream));
  EXPECT(fetch(r, rank[r].out)[9], value(1, 9));
  OK(ncclCommAbort(rank[r].comm));
  OK(ncclCommDestroy(rest));
}

// The argument is the number of devices, which ranks take in turn.
int main(int count, char** arguments) {
  Id id;
  pid_t children[3];
  if (count > 1) devices = atoi(arguments[1]);
  alarm(240);
  OK(ncclGetUniqueId(&id));
  for (int r = 0; r < 3; r++) {
    if (!(children[r] = fork())) {
      alarm(240);
      process(r, id);
      return 0;
    }
  }
  for (int r = 0, status; r < 3; r++) {
    EXPECT(waitpid(children[r], &status, 0), children[r]);
    EXPECT(status, r == 2 ? SIGKILL : 0);
  }
  one_thread();
  puts("every check passed");
}
