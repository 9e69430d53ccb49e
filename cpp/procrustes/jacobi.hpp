// Hestenes' one-sided Jacobi SVD, a matrix per lane. Include from SIMD_SOURCES only.
#pragma once

#include "procrustes/lanes.hpp"
#include "procrustes/procrustes.hpp"

namespace stanchion::STANCHION_ISA {

// Of a column's squared length, where the matrix's largest entry is 1. Less is rounding noise.
constexpr double kNegligible = 1e-32;

// A matrix by columns. Each has `height` entries, and then the `width` of its column of V.
struct Columns {
  Lanes* operator[](int column) const { return data + column * (height + width); }
  Lanes* data;
  int height, width;
};

// Turns pairs of columns, and V's with them, until no two have a cosine above `tolerance`.
inline void orthogonalise(Columns matrix, double tolerance) {
  constexpr int kMostSweeps = 60;  // about 8 are needed
  constexpr int kMostPairs = procrustes::kMostColumns / 2;
  const int height = matrix.height, width = matrix.width, seats = (width - 1) | 1;
  // A round of a tournament has disjoint pairs, whose slow roots and divisions overlap.
  for (int step = 0, round = 0, quiet = 0; quiet < seats && step < kMostSweeps * seats; ++step) {
    Lanes *lefts[kMostPairs], *rights[kMostPairs], cosines[kMostPairs], sines[kMostPairs];
    int turns = 0;
    for (int k = width % 2; 2 * k < seats; ++k) {
      const int up = round + k, down = round - k;
      Lanes* left = matrix[up < seats ? up : up - seats];
      Lanes* right = matrix[k == 0 ? seats : down < 0 ? down + seats : down];
      Lanes alpha{}, beta{}, gamma{};
      for (int row = 0; row < height; ++row) {
        alpha += left[row] * left[row];
        beta += right[row] * right[row];
        gamma += left[row] * right[row];
      }
      const Lanes excess = gamma * gamma - tolerance * tolerance * alpha * beta;
      const Lanes need = min(excess, min(alpha, beta) - kNegligible);
      if (!(max_lane(need) > 0)) continue;
      // The others get the identity, exactly, and so do not depend on their neighbours.
      gamma = need > 0 ? gamma : 0;
      const Lanes half = need > 0 ? (beta - alpha) / 2 : 1;
      const Lanes radius = root(half * half + gamma * gamma), side = magnitude(half) + radius;
      const Lanes scale = 1 / root(2 * radius * side);
      lefts[turns] = left, rights[turns] = right;
      cosines[turns] = side * scale, sines[turns] = (half < 0 ? -gamma : gamma) * scale;
      ++turns;
    }
    for (int turn = 0; turn < turns; ++turn) {
      Lanes *left = lefts[turn], *right = rights[turn];
      const Lanes cosine = cosines[turn], sine = sines[turn];
      for (int row = 0; row < height + width; ++row) {
        const Lanes x = left[row], y = right[row];
        left[row] = cosine * x - sine * y;
        right[row] = sine * x + cosine * y;
      }
    }
    quiet = turns ? 0 : quiet + 1;
    round = round + 1 < seats ? round + 1 : 0;
  }
}

// Fills a zero column of one lane with a unit vector that is orthogonal to the other columns.
inline void complete(Columns matrix, int column, int lane) {
  int axis = 0;  // the one that they cover least
  double least = kInfinity, vector[procrustes::kMostColumns] = {};
  for (int row = 0; row < matrix.height; ++row) {
    double covered = 0;
    for (int j = 0; j < matrix.width; ++j) covered += matrix[j][row][lane] * matrix[j][row][lane];
    if (covered < least) least = covered, axis = row;
  }
  vector[axis] = 1;
  for (int pass = 0; pass < 2; ++pass) {
    for (int j = 0; j < matrix.width; ++j) {
      double along = 0;
      for (int row = 0; row < matrix.height; ++row) along += vector[row] * matrix[j][row][lane];
      for (int row = 0; row < matrix.height; ++row) vector[row] -= along * matrix[j][row][lane];
    }
  }
  double square = 0;
  for (int row = 0; row < matrix.height; ++row) square += vector[row] * vector[row];
  const double length = __builtin_sqrt(square);
  for (int row = 0; row < matrix.height; ++row) matrix[column][row][lane] = vector[row] / length;
}

// Of a square matrix, by Householder's reflections, which need no pivots and so no branches.
inline Lanes determinant(Columns matrix, Lanes* work) {
  const int size = matrix.width;
  for (int k = 0; k < size * size; ++k) work[k] = matrix[k / size][k % size];
  Lanes product = broadcast(1.0);
  for (int k = 0; k + 1 < size; ++k) {
    Lanes* axis =
        work + k * size;  // of unit length below the diagonal, as the matrix is orthogonal
    const Lanes sign = axis[k] < 0 ? broadcast(-1.0) : 1;
    axis[k] += sign;
    product *= sign;
    const Lanes scale = 1 / magnitude(axis[k]);
    for (Lanes* other = axis + size; other != work + size * size; other += size) {
      Lanes along{};
      for (int row = k; row < size; ++row) along += axis[row] * other[row];
      for (int row = k; row < size; ++row) other[row] -= along * scale * axis[row];
    }
  }
  return product * work[size * size - 1];
}

}  // namespace stanchion::STANCHION_ISA
