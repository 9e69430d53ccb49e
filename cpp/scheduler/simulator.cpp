#include "scheduler/simulator.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <set>
#include <tuple>

#include "runtime/thread_pool.hpp"

namespace stanchion::scheduler {
namespace {

constexpr int kRoundsPerPoll = 1 << 12;

struct Job {
  std::size_t index;
  Rank rank;
  std::int64_t context;  // the prompt and the answer so far; a running job holds this much memory
  double lateness, admitted = -1;
  std::int64_t generated = 0, cached = 0;

  bool is_decoding() const { return generated > 0 && cached + 1 == context; }
  bool operator<(const Job& other) const {
    return std::tie(rank.key, index) < std::tie(other.rank.key, other.index);
  }
};

class Simulation {
 public:
  Simulation(std::span<const Request> requests, const Server& server, Policy& policy,
             const Timeline& timeline)
      : requests_(requests), server_(server), policy_(policy), timeline_(timeline) {}

  Totals run() {
    for (std::size_t round = 1; arrived_ < requests_.size() || !is_idle(); ++round) {
      if (is_idle()) now_ = std::max(now_, next_arrival());
      for (; next_arrival() <= now_; ++arrived_) {
        const Request& request = requests_[arrived_];
        const double lateness = policy_.guard.at(request.arrival);
        waiting_.insert({arrived_, policy_.rank(arrived_, request, lateness, 0),
                         request.input_tokens, lateness});
      }
      swapped_tokens_ = 0;
      const bool is_full = held_ > server_.kv_tokens;
      while (held_ > server_.kv_tokens) evict(std::max_element(running_.begin(), running_.end()));
      if (!is_full) admit();
      now_ += swapped_tokens_ * server_.swap_seconds;
      if (!is_full && std::ranges::all_of(running_, &Job::is_decoding)) {
        decode_until_an_event();
      } else {
        step();
      }
      retire_and_refresh();
      if (round % kRoundsPerPoll == 0) poll_interrupt();
    }
    return totals_;
  }

 private:
  bool is_idle() const { return waiting_.empty() && running_.empty(); }

  double next_arrival() const {
    return arrived_ < requests_.size() ? requests_[arrived_].arrival
                                       : std::numeric_limits<double>::infinity();
  }

  double step_seconds(double tokens, double read, double pairs) const {
    const auto [a, b, c, d, e, f, g] = server_.step;
    const auto [all, share] = server_.experts;
    const double experts = all > 0 ? all * (1 - std::pow(1 - share, tokens)) : 0;
    return std::max(a + b * tokens, c + d * tokens) + (pairs > 0 ? e + g : e) * read + f * pairs +
           experts;
  }

  void evict(std::vector<Job>::iterator place) {
    Job job = *place;
    running_.erase(place);
    held_ -= job.context;
    if (!server_.swaps) job.cached = 0;
    swapped_tokens_ += job.cached;
    ++timeline_.preemptions[job.index];
    waiting_.insert(job);
  }

  // In order of rank, while the step has tokens to spare.
  void admit() {
    while (true) {
      std::int64_t pending = 0;
      for (const Job& job : running_) pending += job.context - job.cached;
      if (pending >= server_.step_tokens) return;
      auto next = waiting_.begin();
      for (std::int64_t tried = 0;; ++next) {
        if (next == waiting_.end() || tried++ == server_.lookahead) return;
        if (can_make_room(*next)) break;
      }
      Job job = *next;
      if (job.admitted < 0) job.admitted = now_;
      waiting_.erase(next);
      while (!fits(job, held_, running_.size())) {
        auto worst = running_.end();
        for (auto other = running_.begin(); other != running_.end(); ++other) {
          if (yields(*other, job) && (worst == running_.end() || *worst < *other)) worst = other;
        }
        evict(worst);
      }
      held_ += job.context;
      swapped_tokens_ += job.cached;
      running_.push_back(job);
    }
  }

  bool fits(const Job& job, std::int64_t held, std::int64_t count) const {
    return count < server_.slots && held + job.context <= server_.kv_tokens;
  }

  // Displacing never pays where the work done would be lost.
  bool yields(const Job& running, const Job& waiting) const {
    return server_.swaps && running.generated < running.rank.preemptible_until &&
           waiting.rank.key + policy_.margin < running.rank.key;
  }

  bool can_make_room(const Job& job) const {
    std::int64_t held = held_, count = running_.size();
    if (fits(job, held, count)) return true;
    for (const Job& other : running_) {
      if (yields(other, job)) held -= other.context, --count;
    }
    return fits(job, held, count);
  }

  // Every decoding job gets its token, and prefills share the rest in order of admission.
  void step() {
    std::int64_t tokens = std::ranges::count_if(running_, &Job::is_decoding), read = 0;
    double pairs = 0;
    for (Job& job : running_) {
      if (job.is_decoding()) {
        read += job.context;
        ++job.cached;
      } else {
        const std::int64_t chunk = std::min(job.context - job.cached, server_.step_tokens - tokens);
        pairs += chunk * (job.cached + chunk / 2.0);
        job.cached += chunk;
        tokens += chunk;
      }
    }
    now_ += step_seconds(tokens, read, pairs);
    count(1, tokens, held_);
    for (Job& job : running_) {
      if (job.cached < job.context) continue;
      if (job.generated++ == 0) timeline_.first_token[job.index] = now_;
      ++job.context;
      ++held_;
    }
  }

  // Until a job ends, is ranked anew, arrives or lacks memory, the batch cannot change.
  void decode_until_an_event() {
    const std::int64_t size = running_.size();
    std::int64_t limit = (server_.kv_tokens - held_) / size + 1, steps = 0;
    for (const Job& job : running_) {
      const std::int64_t event = std::min(requests_[job.index].output_tokens, job.rank.refresh_at);
      limit = std::min(limit, event - job.generated);
    }
    const double arrival = next_arrival();
    do {
      now_ += step_seconds(size, held_, 0);
      held_ += size;
    } while (++steps < limit && now_ < arrival);
    count(steps, steps * size, held_ - size);
    for (Job& job : running_) job.generated += steps, job.cached += steps, job.context += steps;
  }

  void count(std::int64_t steps, std::int64_t tokens, std::int64_t held) {
    totals_.steps += steps;
    totals_.computed_tokens += tokens;
    totals_.peak_kv_tokens = std::max(totals_.peak_kv_tokens, held);
  }

  void retire_and_refresh() {
    auto kept = running_.begin();
    for (Job& job : running_) {
      const Request& request = requests_[job.index];
      if (job.generated == request.output_tokens) {
        timeline_.last_token[job.index] = now_;
        held_ -= job.context;
        if (policy_.learns()) policy_.predictor.learn(job.index);
        policy_.guard.observe(now_ - job.admitted);
        continue;
      }
      if (job.generated == job.rank.refresh_at) {
        job.rank = policy_.rank(job.index, request, job.lateness, job.generated);
      }
      *kept++ = job;
    }
    running_.erase(kept, running_.end());
  }

  const std::span<const Request> requests_;
  const Server& server_;
  Policy& policy_;
  const Timeline& timeline_;
  std::set<Job> waiting_;
  std::vector<Job> running_;  // in order of admission
  std::size_t arrived_ = 0;
  std::int64_t held_ = 0, swapped_tokens_ = 0;
  double now_ = 0;
  Totals totals_;
};

}  // namespace

Totals simulate(std::span<const Request> requests, const Server& server, Policy& policy,
                const Timeline& timeline) {
  return Simulation(requests, server, policy, timeline).run();
}

}  // namespace stanchion::scheduler
