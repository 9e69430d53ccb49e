#include "runtime/thread_pool.hpp"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>

namespace stanchion {
namespace {

using Clock = std::chrono::steady_clock;
constexpr auto kPollInterval = std::chrono::milliseconds(50);

std::atomic<int> chosen_threads{0};
std::atomic<void (*)()> interrupt_poll{nullptr};

struct Stopped {};

class Job {
 public:
  Job(std::size_t count, const std::function<void(std::size_t, int)>& task, Interrupts interrupts)
      : count_(count), task_(task), interrupts_(interrupts) {}

  void work(int worker);

  void check(int worker) {
    if (failed_.load(std::memory_order_relaxed)) throw Stopped{};
    if (worker != 0 || interrupts_ == Interrupts::wait || Clock::now() < next_poll_) return;
    poll_interrupt();
    next_poll_ = Clock::now() + kPollInterval;
  }

  template <class Step>
  void keep_first_error(Step step) {
    try {
      step();
    } catch (...) {
      if (!failed_.exchange(true)) error_ = std::current_exception();
    }
  }

  void rethrow() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  const std::size_t count_;
  const std::function<void(std::size_t, int)>& task_;
  const Interrupts interrupts_;
  Clock::time_point next_poll_ = Clock::now() + kPollInterval;
  std::exception_ptr error_;
  std::atomic<bool> failed_{false};
  alignas(64) std::atomic<std::size_t> next_{0};
};

struct Assignment {
  Job* job = nullptr;
  int worker = 0;
};
thread_local Assignment assignment;

void Job::work(int worker) {
  const Assignment outer = std::exchange(assignment, {this, worker});
  keep_first_error([&] {
    for (std::size_t index; (index = next_.fetch_add(1)) < count_;) {
      check(worker);
      task_(index, worker);
    }
  });
  assignment = outer;
}

class Pool {
 public:
  // False if another job holds the pool.
  bool try_run(Job& job, int helpers) {
    std::unique_lock lock(mutex_);
    if (job_ != nullptr) return false;
    grow(helpers);
    job_ = &job;
    open_seats_ = helpers;
    lock.unlock();
    wake_.notify_all();

    job.work(0);

    lock.lock();
    open_seats_ = 0;
    while (!idle_.wait_for(lock, kPollInterval, [&] { return working_ == 0; })) {
      lock.unlock();
      job.keep_first_error([&] { job.check(0); });
      lock.lock();
    }
    job_ = nullptr;
    return true;
  }

 private:
  void grow(int helpers) {
    try {
      for (; threads_ < helpers; ++threads_) std::thread([this] { serve(); }).detach();
    } catch (const std::system_error&) {
      // At the process's thread limit, fewer threads give the same result.
    }
  }

  void serve() {
    std::unique_lock lock(mutex_);
    while (true) {
      wake_.wait(lock, [&] { return open_seats_ > 0; });
      const int worker = open_seats_--;
      ++working_;
      lock.unlock();
      job_->work(worker);
      lock.lock();
      if (--working_ == 0) idle_.notify_one();
    }
  }

  std::mutex mutex_;
  std::condition_variable wake_, idle_;
  Job* job_ = nullptr;
  int threads_ = 0, open_seats_ = 0, working_ = 0;
};

// Never destroyed: its threads outlive static destructors. A forked child has none of those
// threads and may inherit a held lock, so it abandons the parent's pool.
Pool* pool = [] {
  pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });
  return new Pool;
}();

int available_cpus() {
#if defined(__linux__)
  cpu_set_t cpus;
  if (sched_getaffinity(0, sizeof cpus, &cpus) == 0) return CPU_COUNT(&cpus);
#endif
  return static_cast<int>(std::max(1u, std::thread::hardware_concurrency()));
}

}  // namespace

int num_threads() {
  const int chosen = chosen_threads.load();
  return chosen > 0 ? chosen : available_cpus();
}

void set_num_threads(int count) { chosen_threads.store(count); }

void set_interrupt_poll(void (*poll)()) { interrupt_poll.store(poll); }

void poll_interrupt() {
  if (const auto poll = interrupt_poll.load()) poll();
}

void checkpoint() {
  if (assignment.job != nullptr) assignment.job->check(assignment.worker);
}

void parallel_for(std::size_t count, int workers, const std::function<void(std::size_t, int)>& task,
                  Interrupts interrupts) {
  Job job(count, task, interrupts);
  const int helpers = static_cast<int>(std::min<std::size_t>(workers, count)) - 1;
  if (helpers <= 0 || !pool->try_run(job, helpers)) job.work(0);
  job.rethrow();
}

}  // namespace stanchion
