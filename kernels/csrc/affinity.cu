// Cosines: rows to unit length, and many small matrix products in one launch.

constexpr float SHORTEST = 1e-12f;  // as torch.nn.functional.normalize

// `units` holds every level's features, then the prototypes. One warp a row.
struct Normalise {
  Strided features, prototypes;
  Int rows_per_level, feature_rows, rows, width;
  float* units;
  float* lengths;
};

extern "C" __global__ void normalise(const __grid_constant__ Normalise p) {
  const Team team(WARP);
  const Int row = team.task;
  if (row >= p.rows) return;
  const bool feature = row < p.feature_rows;
  const Int level = feature ? row / p.rows_per_level : 0;
  const auto value = [&](Int column) {
    return feature ? p.features.at(level, row - level * p.rows_per_level, column)
                   : p.prototypes.at(row - p.feature_rows, column);
  };
  float squares = 0;
  for (Int column = team.member; column < p.width; column += WARP) squares += value(column) * value(column);
  const float length = fmaxf(sqrtf(team.sum(squares)), SHORTEST);
  for (Int column = team.member; column < p.width; column += WARP) {
    p.units[row * p.width + column] = value(column) / length;
  }
  if (team.member == 0) p.lengths[row] = length;
}

// Turns the gradient of the unit rows into that of the rows they came from, in place.
struct NormaliseBackward {
  const float* units;
  const float* lengths;
  Int rows, width;
  float* gradient;
};

extern "C" __global__ void normalise_backward(const __grid_constant__ NormaliseBackward p) {
  const Team team(WARP);
  if (team.task >= p.rows) return;
  const float* unit = p.units + team.task * p.width;
  float* gradient = p.gradient + team.task * p.width;
  float along = 0;
  for (Int column = team.member; column < p.width; column += WARP) along += unit[column] * gradient[column];
  along = team.sum(along);
  for (Int column = team.member; column < p.width; column += WARP) {
    gradient[column] = (gradient[column] - along * unit[column]) / p.lengths[team.task];
  }
}

constexpr int MAX_PRODUCTS = 8;
constexpr int MAX_TERMS = 3;
constexpr int TILE = 32;  // of the result, for one block: small, so that the heads' shapes fill a GPU
constexpr int SIDE = 16;  // the block's threads are SIDE by SIDE, each with EACH by EACH results
constexpr int EACH = TILE / SIDE;
constexpr int DEPTH = 32;

// out = the sum over terms of left times right transposed. Both have `depth` columns.
struct Product {
  float* out;
  Int out_stride, rows, columns, first_block, terms;
  struct {
    Strided left, right;
    Int depth;
  } term[MAX_TERMS];
};

struct Products {
  Int count;
  Product product[MAX_PRODUCTS];
};

// Neighbouring threads read along whichever axis is contiguous. The tile's padding avoids bank conflicts.
__device__ void load_tile(float (*tile)[TILE + 1], const Strided& matrix, Int row, Int rows, Int k, Int depth) {
  const bool along_depth = matrix.stride[1] == 1;
  for (int item = threadIdx.x; item < TILE * DEPTH; item += BLOCK) {
    const int i = along_depth ? item / DEPTH : item % TILE;
    const int j = along_depth ? item % DEPTH : item / TILE;
    tile[j][i] = row + i < rows && k + j < depth ? matrix.at(row + i, k + j) : 0.0f;
  }
}

extern "C" __global__ void products(const __grid_constant__ Products all) {
  int which = 0;
  while (which + 1 < all.count && blockIdx.x >= all.product[which + 1].first_block) ++which;
  const Product& p = all.product[which];
  const Int block = blockIdx.x - p.first_block, tiles_across = (p.columns + TILE - 1) / TILE;
  const Int row = block / tiles_across * TILE, column = block % tiles_across * TILE;
  const int y = threadIdx.x / SIDE, x = threadIdx.x % SIDE;

  __shared__ float left[DEPTH][TILE + 1], right[DEPTH][TILE + 1];
  float sums[EACH][EACH] = {};
  for (int t = 0; t < p.terms; ++t) {
    for (Int k = 0; k < p.term[t].depth; k += DEPTH) {
      load_tile(left, p.term[t].left, row, p.rows, k, p.term[t].depth);
      load_tile(right, p.term[t].right, column, p.columns, k, p.term[t].depth);
      __syncthreads();
#pragma unroll
      for (int step = 0; step < DEPTH; ++step) {
        for (int i = 0; i < EACH; ++i) {
          for (int j = 0; j < EACH; ++j) sums[i][j] += left[step][y + i * SIDE] * right[step][x + j * SIDE];
        }
      }
      __syncthreads();
    }
  }
  for (int i = 0; i < EACH; ++i) {
    for (int j = 0; j < EACH; ++j) {
      const Int r = row + y + i * SIDE, c = column + x + j * SIDE;
      if (r < p.rows && c < p.columns) p.out[r * p.out_stride + c] = sums[i][j];
    }
  }
}
