// UVᵀ by Hestenes' one-sided Jacobi SVD, a team per matrix and a lane per pair of columns.
//
// The thresholds are those of cpp/procrustes, where a lane has a whole matrix.
#pragma once

#include <cmath>

#include "problems.hpp"

namespace stanchion::gpu {

template <class Team>
class Jacobi {
 public:
  // Works on the transpose if need be, so that its matrix is no wider than high.
  STANCHION_DEVICE Jacobi(Team& team, int rows, int columns, std::byte* shared)
      : team_(team),
        is_swapped_(rows < columns),
        height_(is_swapped_ ? columns : rows),
        width_(is_swapped_ ? rows : columns),
        data_(reinterpret_cast<double*>(shared)) {}

  // Returns whether the matrix is in range. One that is not is read as zeros.
  STANCHION_DEVICE bool load(const double* matrix) {
    double largest = 0;
    for (int k = team_.lane; k < height_ * width_; k += team_.size) {
      largest = fabs(matrix[k]) < 1e300 ? fmax(largest, fabs(matrix[k])) : INFINITY;
    }
    largest = team_.max(largest);
    const bool is_in_range = largest > 1e-250 && largest < 1e300;
    const double scale = 1 / largest;
    for (int j = team_.lane; j < width_; j += team_.size) {
      for (int i = 0; i < height_; ++i) u(j)[i] = is_in_range ? matrix[place(i, j)] * scale : 0;
      for (int i = 0; i < width_; ++i) v(j)[i] = i == j;
    }
    team_.sync();
    return is_in_range;
  }

  // In rounds of a tournament, whose pairs are disjoint, until no cosine is above `tolerance`.
  STANCHION_DEVICE void orthogonalise(double tolerance) {
    constexpr int kMostSweeps = 60;  // about 8 are needed
    const int seats = (width_ - 1) | 1;
    for (int step = 0, quiet = 0; quiet < seats && step < kMostSweeps * seats; ++step) {
      bool has_turned = false;
      for (int k = width_ % 2 + team_.lane; 2 * k < seats; k += team_.size) {
        const int right = k == 0 ? seats : (step + seats - k) % seats;
        has_turned |= turn(u((step + k) % seats), u(right), tolerance);
      }
      quiet = team_.ballot(has_turned) ? 0 : quiet + 1;
    }
  }

  // From UΣ to U. Returns the column of the least singular value.
  STANCHION_DEVICE int normalise() {
    std::uint64_t weakest = ~std::uint64_t{0};
    bool is_singular = false;
    for (int j = team_.lane; j < width_; j += team_.size) {
      const double square = dot(u(j), u(j));
      // With a margin, so that rounding cannot keep a column that was never turned.
      const double scale = square > 2 * kNegligible ? 1 / sqrt(square) : 0;
      for (int i = 0; i < height_; ++i) u(j)[i] *= scale;
      is_singular |= scale == 0;
      const std::uint64_t key = Team::bits_of(square) >> 5 << 5 | j;
      weakest = key < weakest ? key : weakest;
    }
    if (team_.ballot(is_singular) && team_.lane == 0) {
      for (int j = 0; j < width_; ++j) {
        if (dot(u(j), u(j)) == 0) complete(j);
      }
    }
    return team_.min(weakest) & 31;
  }

  // Writes UVᵀ.
  STANCHION_DEVICE void store(double* result) const {
    for (int k = team_.lane; k < height_ * width_; k += team_.size) {
      double sum = 0;
      for (int j = 0; j < width_; ++j) sum += u(j)[k / width_] * v(j)[k % width_];
      result[place(k / width_, k % width_)] = sum;
    }
  }

  // Turns a stored reflection into the best rotation. V is a product of rotations, so U decides.
  STANCHION_DEVICE void make_proper(double* result, int weakest) {
    team_.sync();
    if (team_.lane == 0) {
      // The determinant needs U's memory, so V's first columns keep what the correction needs.
      for (int i = 0; i < width_; ++i) v(0)[i] = v(weakest)[i];
      if (width_ > 1) {
        for (int i = 0; i < width_; ++i) v(1)[i] = u(weakest)[i];
      }
    }
    team_.sync();
    if (determinant() > 0) return;
    for (int k = team_.lane; k < width_ * width_; k += team_.size) {
      result[k] = width_ == 1 ? 1 : result[k] - 2 * v(1)[k / width_] * v(0)[k % width_];
    }
  }

 private:
  // Of a column's squared length, where the matrix's largest entry is 1. Less is rounding noise.
  static constexpr double kNegligible = 1e-32;

  STANCHION_DEVICE double* u(int j) const { return data_ + j * Polar::stride(height_, width_); }
  STANCHION_DEVICE double* v(int j) const { return u(j) + height_; }
  STANCHION_DEVICE int place(int i, int j) const {
    return is_swapped_ ? j * height_ + i : i * width_ + j;
  }

  STANCHION_DEVICE double dot(const double* x, const double* y, int first = 0) const {
    double sum = 0;
    for (int i = first; i < height_; ++i) sum += x[i] * y[i];
    return sum;
  }

  STANCHION_DEVICE bool turn(double* left, double* right, double tolerance) {
    double alpha = 0, beta = 0, gamma = 0;
    for (int i = 0; i < height_; ++i) {
      alpha += left[i] * left[i], beta += right[i] * right[i], gamma += left[i] * right[i];
    }
    if (gamma * gamma <= tolerance * tolerance * alpha * beta) return false;
    if (fmin(alpha, beta) <= kNegligible) return false;
    const double half = (beta - alpha) / 2, radius = sqrt(half * half + gamma * gamma);
    const double side = fabs(half) + radius, scale = 1 / sqrt(2 * radius * side);
    const double cosine = side * scale, sine = (half < 0 ? -gamma : gamma) * scale;
    for (int i = 0; i < height_ + width_; ++i) {
      const double x = left[i], y = right[i];
      left[i] = cosine * x - sine * y, right[i] = sine * x + cosine * y;
    }
    return true;
  }

  // Fills a zero column with a unit vector that is orthogonal to the other columns.
  STANCHION_DEVICE void complete(int column) {
    int axis = 0;  // the one that they cover least
    double least = INFINITY, *vector = u(column);
    for (int i = 0; i < height_; ++i) {
      double covered = 0;
      for (int j = 0; j < width_; ++j) covered += u(j)[i] * u(j)[i];
      if (covered < least) least = covered, axis = i;
    }
    vector[axis] = 1;
    for (int step = 0; step < 2 * width_; ++step) {
      if (step % width_ == column) continue;
      const double *other = u(step % width_), along = dot(vector, other);
      for (int i = 0; i < height_; ++i) vector[i] -= along * other[i];
    }
    const double length = sqrt(dot(vector, vector));
    for (int i = 0; i < height_; ++i) vector[i] /= length;
  }

  // Of U, which it overwrites, by Householder's reflections.
  STANCHION_DEVICE double determinant() {
    double product = 1;
    for (int k = 0; k + 1 < width_; ++k) {
      const double* axis = u(k);  // of unit length from the diagonal down, as U is orthogonal
      const double sign = axis[k] < 0 ? -1 : 1, head = axis[k] + sign;
      for (int j = k + 1 + team_.lane; j < width_; j += team_.size) {
        const double along = (head * u(j)[k] + dot(axis, u(j), k + 1)) / fabs(head);
        for (int i = k + 1; i < height_; ++i) u(j)[i] -= along * axis[i];
      }
      product *= sign;
      team_.sync();
    }
    return product * u(width_ - 1)[width_ - 1];
  }

  Team& team_;
  const bool is_swapped_;
  const int height_, width_;
  double* const data_;  // by columns: each of U's, and then V's
};

template <class Team>
STANCHION_DEVICE void solve(Team& team, const Polar& problem, std::int64_t index,
                            std::byte* shared) {
  const std::int64_t offset = index * problem.rows * problem.columns;
  Jacobi<Team> jacobi(team, problem.rows, problem.columns, shared);
  if (!jacobi.load(problem.matrices + offset)) Team::raise(problem.out_of_range);
  jacobi.orthogonalise(problem.tolerance);
  const int weakest = jacobi.normalise();
  jacobi.store(problem.factors + offset);
  if (problem.is_proper) jacobi.make_proper(problem.factors + offset, weakest);
}

}  // namespace stanchion::gpu
