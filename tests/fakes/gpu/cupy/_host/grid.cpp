// Runs a kernel's threads, and checks each of its loads and stores.
//
// The kernel is compiled for ThreadSanitizer, which puts a call before every access. It is linked
// with the functions below instead of that library.
#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include "grid.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;
// The bounds of this library, which holds the kernel's constants and shared memory.
__attribute__((visibility("hidden"))) extern const char __ehdr_start[], _end[];

namespace host {

struct Span {
    const char *start, *end;
    const char* covered;  // for a strided array, which of those bytes are its own
    bool writable;
};

enum State { RUNNING, AT_WARP_BARRIER, AT_BLOCK_BARRIER, ENDED };
const unsigned MOST_THREADS = 1024, MOST_ARGUMENTS = 4096, WARP = 32, STACK = 32 << 10;

static Word arguments[MOST_ARGUMENTS], offered[MOST_THREADS];
static const Span *spans, *spans_end;
static const char* stack_top;
static char fault[200];
// Threads take turns by `_longjmp`, since `swapcontext` makes a system call each time.
static jmp_buf scheduler, paused[MOST_THREADS];
static char* stacks;  // none unless the kernel has barriers
static unsigned started;
static State states[MOST_THREADS];
static unsigned current;
static bool backwards;

template <class... Details> static void fail(const char* format, Details... details) {
    int length = snprintf(fault, sizeof fault, "thread %u of block %u: ", current, blockIdx.x);
    snprintf(fault + length, sizeof fault - length, format, details...);
    _longjmp(scheduler, 1);
}

static void check(const char* at, size_t size, bool writes) {
    if (at >= __builtin_frame_address(0) && at < stack_top) return;
    if (at >= __ehdr_start && at < _end) return;
    for (const Span* span = spans; span < spans_end; span++)
        if (at >= span->start && at + size <= span->end && (span->writable || !writes) &&
            !(span->covered && memchr(span->covered + (at - span->start), 0, size)))
            return;
    fail(writes ? "a write of %zu bytes outside the arrays that it may write"
                : "a read of %zu bytes outside its arrays", size);
}

static dim3 position(unsigned index, dim3 size) {
    return {index % size.x, index / size.x % size.y, index / size.x / size.y};
}

static unsigned count(dim3 size) { return size.x * size.y * size.z; }

static void choose_thread(unsigned turn) {
    current = backwards ? count(blockDim) - 1 - turn : turn;
    threadIdx = position(current, blockDim);
}

static void pause(State state) {
    states[current] = state;
    if (!_setjmp(paused[current])) _longjmp(scheduler, 1);
}

void wait_for_block() { pause(AT_BLOCK_BARRIER); }
void wait_for_warp() { pause(AT_WARP_BARRIER); }
int lane() { return current % WARP; }

Word exchange(Word own, int from) {
    offered[current] = own;
    wait_for_warp();
    unsigned other = current - lane() + from % WARP;
    Word taken = other < count(blockDim) && states[other] != ENDED ? offered[other] : ~0ull;
    wait_for_warp();
    return taken;
}

static bool release(State barrier) {
    bool any = false;
    for (unsigned thread = 0; thread < count(blockDim); thread++)
        if (states[thread] == barrier) states[thread] = RUNNING, any = true;
    return any;
}

static void run_in_every_block() {
    for (;;) {
        pause(ENDED);
        run_thread(arguments);
    }
}

static void start_thread() {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = stacks + current * STACK;
    context.uc_stack.ss_size = STACK;
    makecontext(&context, run_in_every_block, 0);
    if (!_setjmp(scheduler)) setcontext(&context);
}

static void resume_thread() {
    if (!_setjmp(scheduler)) _longjmp(paused[current], 1);
}

static void run_block_in_turns() {
    for (; started < count(blockDim); started++) current = started, start_thread();
    for (unsigned thread = 0; thread < count(blockDim); thread++) states[thread] = RUNNING;
    do {
        for (unsigned turn = 0; turn < count(blockDim) && !*fault; turn++) {
            choose_thread(turn);
            stack_top = stacks + (current + 1) * STACK;
            if (states[current] == RUNNING) resume_thread();
        }
    } while (!*fault && (release(AT_WARP_BARRIER) || release(AT_BLOCK_BARRIER)));
}

static void run_block_straight() {
    stack_top = (char*)__builtin_frame_address(0);
    if (_setjmp(scheduler)) return;
    for (unsigned turn = 0; turn < count(blockDim); turn++) {
        choose_thread(turn);
        run_thread(arguments);
    }
}

// Returns what went wrong, or an empty string.
EXPORTED const char* host_launch(const dim3* sizes, const Word* words, int word_count,
                                 const Span* arrays, int array_count, bool has_barriers,
                                 bool in_reverse) {
    gridDim = sizes[0], blockDim = sizes[1];
    memcpy(arguments, words, word_count * sizeof(Word));
    spans = arrays, spans_end = arrays + array_count;
    backwards = in_reverse;
    *fault = 0;
    stacks = has_barriers ? (char*)malloc(count(blockDim) * STACK) : nullptr;
    started = 0;
    for (unsigned turn = 0; turn < count(gridDim) && !*fault; turn++) {
        blockIdx = position(backwards ? count(gridDim) - 1 - turn : turn, gridDim);
        has_barriers ? run_block_in_turns() : run_block_straight();
    }
    free(stacks);
    return fault;
}

extern "C" {
#define CHECKS(size) \
    void __tsan_read##size(char* at) { check(at, size, false); } \
    void __tsan_write##size(char* at) { check(at, size, true); } \
    void __tsan_unaligned_read##size(char* at) { check(at, size, false); } \
    void __tsan_unaligned_write##size(char* at) { check(at, size, true); }
CHECKS(1) CHECKS(2) CHECKS(4) CHECKS(8) CHECKS(16)
void __tsan_read_range(char* at, size_t size) { check(at, size, false); }
void __tsan_write_range(char* at, size_t size) { check(at, size, true); }
void __tsan_init() {}
void __tsan_func_entry(void*) {}
void __tsan_func_exit() {}
void __ubsan_handle_out_of_bounds(void*, long index) { fail("index %ld is out of bounds", index); }
void __ubsan_handle_add_overflow(void*, void*, void*) { fail("%s", "signed overflow in +"); }
void __ubsan_handle_sub_overflow(void*, void*, void*) { fail("%s", "signed overflow in -"); }
void __ubsan_handle_mul_overflow(void*, void*, void*) { fail("%s", "signed overflow in *"); }
void __ubsan_handle_negate_overflow(void*, void*) { fail("%s", "signed overflow in -"); }
void __ubsan_handle_divrem_overflow(void*, void*, void*) { fail("%s", "integer division by zero"); }
}

}  // namespace host
