#include "bellman/sweeper.hpp"

#include <algorithm>
#include <atomic>
#include <limits>
#include <vector>

#include "runtime/thread_pool.hpp"

namespace stanchion::bellman {
namespace {

constexpr std::size_t kBlockStates = 256;
constexpr double kLowest = -std::numeric_limits<double>::infinity();

double expected(const double* probabilities, const std::int32_t* successors, std::int32_t length,
                const double* values) {
  double even = 0, odd = 0;
  std::int32_t k = 0;
  for (; k + 1 < length; k += 2) {
    even += probabilities[k] * values[successors[k]];
    odd += probabilities[k + 1] * values[successors[k + 1]];
  }
  if (k < length) even += probabilities[k] * values[successors[k]];
  return even + odd;
}

void prefetch(const Model& model, std::int32_t row) {
  for (const std::int32_t k : {model.row_starts[row], model.row_starts[row + 1] - 1}) {
    __builtin_prefetch(model.probabilities + k);
    __builtin_prefetch(model.successors + k);
  }
  __builtin_prefetch(model.rewards + row);
}

template <class Work>
void for_each_block(std::size_t states, Work work) {
  const std::size_t blocks = (states + kBlockStates - 1) / kBlockStates;
  parallel_for(blocks, num_threads(), [&](std::size_t block, int) {
    work(block * kBlockStates, std::min((block + 1) * kBlockStates, states));
  });
}

}  // namespace

Sweeper::Sweeper(const Model& model, double discount, double* backups, std::int32_t* best_rows)
    : model_(model),
      discount_(discount),
      backups_(backups),
      best_rows_(best_rows),
      ceilings_(new double[model.offsets[model.states]]),
      leaders_(new Leader[model.states]) {
  std::int32_t used = 0;
  for (std::size_t state = 0; state < model.states; ++state) {
    std::int32_t longest = 0;
    for (std::int32_t row = model.offsets[state]; row < model.offsets[state + 1]; ++row) {
      longest = std::max(longest, model.row_starts[row + 1] - model.row_starts[row]);
    }
    leaders_[state].start = used;
    used += longest;
  }
  leader_successors_.reset(new std::int32_t[used]);
  leader_probabilities_.reset(new double[used]);
  for_each_block(model.states, [&](std::size_t first, std::size_t end) {
    for (std::size_t state = first; state < end; ++state) {
      std::int32_t best = model.offsets[state];
      double highest = kLowest;
      for (std::int32_t row = best; row < model.offsets[state + 1]; ++row) {
        ceilings_[row] = model.rewards[row];
        best = model.rewards[row] > highest ? row : best;
        highest = std::max(highest, model.rewards[row]);
      }
      backups[state] = highest;
      best_rows[state] = best;
      prefetch(model, best);
    }
    for (std::size_t state = first; state < end; ++state) {
      elect(state, best_rows[state]);
      find_rival(state);
    }
  });
}

std::size_t Sweeper::sweep(const double* values, double rise) {
  std::atomic<std::size_t> evaluated = 0;
  for_each_block(model_.states, [&](std::size_t first, std::size_t end) {
    evaluated += sweep_block(first, end, values, rise);
  });
  return evaluated;
}

std::size_t Sweeper::sweep_block(std::size_t first, std::size_t end, const double* values,
                                 double rise) {
  std::size_t contested[kBlockStates], contests = 0;
  for (std::size_t state = first; state < end; ++state) {
    const Leader& leader = leaders_[state];
    const double q = leader.reward + discount_ * expected(&leader_probabilities_[leader.start],
                                                          &leader_successors_[leader.start],
                                                          leader.length, values);
    backups_[state] = q;
    contested[contests] = state;
    contests += leader.rival_ceiling >= q - rise;
  }

  // Listing the rivals first lets their rows load while the others are listed.
  std::size_t room = 1, count = 0;
  for (std::size_t k = 0; k < contests; ++k) {
    room += model_.offsets[contested[k] + 1] - model_.offsets[contested[k]];
    __builtin_prefetch(&ceilings_[model_.offsets[contested[k]]]);
    __builtin_prefetch(&model_.row_starts[model_.offsets[contested[k]]]);
  }
  std::vector<std::int32_t> rivals(room);
  for (std::size_t k = 0; k < contests; ++k) {
    const std::size_t state = contested[k], start = count;
    const double bar = backups_[state] - rise;
    const std::int32_t last = model_.offsets[state + 1];
    for (std::int32_t row = model_.offsets[state]; row < last; ++row) {
      rivals[count] = row;
      count += ceilings_[row] >= bar;
    }
    for (std::size_t j = start; j < count; ++j) prefetch(model_, rivals[j]);
  }
  for (std::size_t k = 0, j = 0; k < contests; ++k) {
    const std::size_t state = contested[k];
    std::int32_t best = best_rows_[state];
    ceilings_[best] = backups_[state] - rise;
    for (; j < count && rivals[j] < model_.offsets[state + 1]; ++j) {
      const std::int32_t row = rivals[j], start = model_.row_starts[row];
      const double q = model_.rewards[row] +
                       discount_ * expected(model_.probabilities + start, model_.successors + start,
                                            model_.row_starts[row + 1] - start, values);
      ceilings_[row] = q - rise;
      best = q > backups_[state] ? row : best;
      backups_[state] = std::max(backups_[state], q);
    }
    if (best != best_rows_[state]) elect(state, best);
    find_rival(state);
  }
  return end - first + count;
}

void Sweeper::elect(std::size_t state, std::int32_t row) {
  Leader& leader = leaders_[state];
  const std::int32_t start = model_.row_starts[row];
  best_rows_[state] = row;
  leader.length = model_.row_starts[row + 1] - start;
  leader.reward = model_.rewards[row];
  std::copy_n(model_.successors + start, leader.length, &leader_successors_[leader.start]);
  std::copy_n(model_.probabilities + start, leader.length, &leader_probabilities_[leader.start]);
}

// The leader's own ceiling is the lowest possible, so that it is never its own rival.
void Sweeper::find_rival(std::size_t state) {
  double highest = ceilings_[best_rows_[state]] = kLowest;
  for (std::int32_t row = model_.offsets[state]; row < model_.offsets[state + 1]; ++row) {
    highest = std::max(highest, ceilings_[row]);
  }
  leaders_[state].rival_ceiling = highest;
}

}  // namespace stanchion::bellman
