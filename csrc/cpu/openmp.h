// The entry points of libgomp, the OpenMP library that torch loads, as GCC calls them for its pragmas. Clang
// turns the same pragmas into calls to a library of its own, whose second pool of threads would compete with
// torch's for the cores.
#pragma once

extern "C" {
// omp parallel num_threads(threads)
void GOMP_parallel(void (*body)(void*), void* argument, unsigned threads, unsigned flags);
int omp_get_thread_num() noexcept;
int omp_get_num_threads() noexcept;

// omp for schedule(monotonic : dynamic, chunk) nowait. While they return true, [*begin, *end) is to be run.
bool GOMP_loop_dynamic_start(long first, long limit, long step, long chunk, long* begin, long* end) noexcept;
bool GOMP_loop_dynamic_next(long* begin, long* end) noexcept;
void GOMP_loop_end_nowait() noexcept;
}
