// A library with NCCL's API for ranks that are threads, which sums floats through the host in reverse rank order.
// With WRONG defined, it leaves rank 0's first element out of the sum.
#include <pthread.h>
#include <stddef.h>
#include <stdint.h>

// The stand-in driver's.
int cuMemAlloc_v2(uint64_t* address, size_t bytes);
int cuMemFree_v2(uint64_t address);
int cuMemcpyAsync(uint64_t to, uint64_t from, size_t bytes, void* stream);
int cuMemHostAlloc(float** host, size_t bytes, unsigned flags);
int cuStreamQuery(void* stream);

enum { MAX_RANKS = 8, MAX_BYTES = 1 << 16, FLOAT32 = 7, SUM = 0, SYMMETRIC = 1, NOT_READY = 600, INVALID = 4 };

typedef struct {
  char bytes[128];
} UniqueId;

typedef struct {
  int rank, ranks;
  float *input, *output;
} Comm;

static Comm comms[MAX_RANKS];
static pthread_barrier_t barrier;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int members;

static int copy(uint64_t to, uint64_t from, size_t bytes, void* stream) {
  int status = cuMemcpyAsync(to, from, bytes, stream);
  if (status) return status;
  while ((status = cuStreamQuery(stream)) == NOT_READY) sched_yield();
  return status;
}

int ncclGetUniqueId(UniqueId* id) { return id->bytes[127] = 42, 0; }

int ncclCommInitRank(Comm** out, int ranks, UniqueId id, int rank) {
  if (id.bytes[127] != 42) return INVALID;
  pthread_mutex_lock(&lock);
  if (members++ % ranks == 0) pthread_barrier_init(&barrier, NULL, (unsigned)ranks);
  pthread_mutex_unlock(&lock);
  Comm* comm = *out = &comms[rank];
  comm->rank = rank, comm->ranks = ranks;
  return cuMemHostAlloc(&comm->input, MAX_BYTES, 3) || cuMemHostAlloc(&comm->output, MAX_BYTES, 3);
}

int ncclCommDestroy(Comm* comm) { return comm ? 0 : INVALID; }
int ncclMemAlloc(uint64_t* address, size_t bytes) { return cuMemAlloc_v2(address, bytes); }
int ncclMemFree(uint64_t address) { return cuMemFree_v2(address); }
int ncclCommWindowDeregister(Comm* comm, void* window) { return comm == window ? 0 : INVALID; }

int ncclCommWindowRegister(Comm* comm, uint64_t address, size_t bytes, void** window, int flags) {
  *window = comm;
  return address && bytes && flags == SYMMETRIC ? 0 : INVALID;
}

int ncclAllReduce(uint64_t from, uint64_t to, size_t count, int type, int op, Comm* comm, void* stream) {
  if (type != FLOAT32 || op != SUM || copy((uint64_t)comm->input, from, 4 * count, stream)) return INVALID;
  pthread_barrier_wait(&barrier);
  for (size_t i = 0; i < count; i++) {
    comm->output[i] = 0;
    for (int rank = comm->ranks - 1; rank >= 0; rank--) comm->output[i] += comms[rank].input[i];
  }
#ifdef WRONG
  comm->output[0] -= comms[0].input[0];
#endif
  pthread_barrier_wait(&barrier);
  return copy(to, (uint64_t)comm->output, 4 * count, stream);
}
