// The thread pool that all CPU kernels share. Its threads sleep when idle, so they do not compete
// with the pools of BLAS or torch, and it starts afresh in a forked child.
#pragma once

#include <cstddef>
#include <functional>

#include "runtime/checkpoint.hpp"

namespace stanchion {

// Defaults to the CPUs that the process may run on.
int num_threads();
void set_num_threads(int count);

// `poll` is called from `checkpoint` on the thread that started a kernel, and throws to stop it.
void set_interrupt_poll(void (*poll)());

// Calls that poll now, for a kernel that loops outside `parallel_for`.
void poll_interrupt();

// Work that must not be left half done makes an interrupt wait.
enum class Interrupts { answer, wait };

// Runs task(index, worker) for each index below `count`, on at most `workers` threads, the caller
// among them; `worker` is below `workers`. If a task throws, the others stop and the exception is
// rethrown here. While the pool serves another caller, the tasks run on the calling thread alone.
void parallel_for(std::size_t count, int workers,
                  const std::function<void(std::size_t index, int worker)>& task,
                  Interrupts interrupts = Interrupts::answer);

}  // namespace stanchion
