#include "allowance.h"

#include <time.h>

#include <cstdlib>
#include <exception>
#include <new>

#ifdef __APPLE__
#include <malloc/malloc.h>
#define malloc_usable_size malloc_size
#else
#include <malloc.h>
#endif

namespace rouse {
namespace {

// Reading the clock is a system call. This many checkpoints take about a tenth of a millisecond.
constexpr unsigned CHECKPOINTS_PER_READING = 2048;

enum Spent : uint8_t { NOTHING, TIME, MEMORY };

struct Allowance {
  bool is_on;
  Spent spent;
  unsigned checkpoints;
  int64_t deadline;
  int64_t bytes;
  void (*on_spent)(uint8_t);

  void spend(Spent what) { on_spent(spent = what); }
};

thread_local Allowance allowance;

int64_t processor_time() {
  timespec now;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return now.tv_sec * int64_t{1'000'000'000} + now.tv_nsec;
}

void* allocate(size_t size) {
  if (allowance.is_on && !allowance.spent && (allowance.bytes < 0 || size > static_cast<size_t>(allowance.bytes))) {
    allowance.spend(MEMORY);
  }
  checkpoint();
  void* block = malloc(size ? size : 1);
  if (!block) throw std::bad_alloc();
  if (allowance.is_on) allowance.bytes -= malloc_usable_size(block);
  return block;
}

void release(void* block) {
  if (allowance.is_on && block) allowance.bytes += malloc_usable_size(block);
  free(block);
}

}  // namespace

void begin_allowance(int64_t nanoseconds, int64_t bytes, void (*on_spent)(uint8_t)) {
  allowance = {true, NOTHING, 0, processor_time() + nanoseconds, bytes, on_spent};
}

uint8_t end_allowance() {
  allowance.is_on = false;
  return allowance.spent;
}

void checkpoint() {
  Allowance& own = allowance;
  if (!own.is_on) return;
  if (!own.spent && ++own.checkpoints % CHECKPOINTS_PER_READING == 0 && processor_time() > own.deadline) {
    own.spend(TIME);
  }
  // A second exception, from a destructor, would end the process.
  if (own.spent && std::uncaught_exceptions() == 0) throw std::bad_alloc();
}

}  // namespace rouse

// The standard library's other forms go through these.
void* operator new(size_t size) { return rouse::allocate(size); }
void operator delete(void* block) noexcept { rouse::release(block); }
void operator delete(void* block, size_t) noexcept { rouse::release(block); }
