// Bellman sweeps that skip the actions which cannot be the best, and so equal full ones.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace stanchion::bellman {

// A sparse row for each pair of a state and an action. State s has the rows from offsets[s].
struct Model {
  const std::int32_t* row_starts;
  const std::int32_t* successors;
  const double* probabilities;
  const double* rewards;
  const std::int32_t* offsets;
  std::size_t states;
};

// An action's Q value is at most its last one, plus all that any value has risen since, discounted.
// It is evaluated only if that reaches the Q value of its state's leader. The leaders' rows are
// copied side by side, since reading them scattered takes four times as long.
class Sweeper {
 public:
  // Makes the first sweep, from values of 0. Each sweep writes to `backups` and `best_rows`.
  Sweeper(const Model& model, double discount, double* backups, std::int32_t* best_rows);

  // `rise` bounds how far any Q value has risen since the first sweep, summed sweep by sweep.
  // Returns how many rows it evaluated.
  std::size_t sweep(const double* values, double rise);

 private:
  struct Leader {
    std::int32_t start, length;
    double reward;
    double rival_ceiling;  // the highest of the state's other rows
  };

  std::size_t sweep_block(std::size_t first, std::size_t end, const double* values, double rise);
  void elect(std::size_t state, std::int32_t row);
  void find_rival(std::size_t state);

  Model model_;
  double discount_;
  double* backups_;
  std::int32_t* best_rows_;
  std::unique_ptr<double[]> ceilings_;  // a row's last Q value, less the rise at that time
  std::unique_ptr<Leader[]> leaders_;
  std::unique_ptr<std::int32_t[]> leader_successors_;
  std::unique_ptr<double[]> leader_probabilities_;
};

}  // namespace stanchion::bellman
