// Sinkhorn for all views and levels. The plan is exp(score / epsilon + row shift + column shift), and is
// stored only at the end: each half of an iteration reads the scores once and writes one kind of shift.

struct Sinkhorn {
  Strided scores;     // (views, rows, columns)
  Strided log_prior;  // (views, columns)
  Segments levels;
  Int views, rows, team;
  double sharpness;      // 1 / epsilon
  float* row_shifts;     // (views, levels, rows)
  float* column_shifts;  // (views, columns)
  Int first;             // the row shifts are not set yet
  float* out;            // (views, rows, columns) on the last iteration, else null

  // Never fused into an addition, so that every pass rounds a score alike.
  __device__ float scaled(Int view, Int row, Int column) const {
    return __fmul_rn(scores.at(view, row, column), float(sharpness));
  }
};

// A block takes WARP neighbouring columns, and each of its warps takes every eighth row.
extern "C" __global__ void sinkhorn_columns(const __grid_constant__ Sinkhorn p) {
  constexpr int WARPS = BLOCK / WARP;
  const Int width = p.levels.width(), blocks_per_view = (width + WARP - 1) / WARP;
  const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
  const Int view = blockIdx.x / blocks_per_view, column = blockIdx.x % blocks_per_view * WARP + lane;

  ExpSum total;
  if (column < width) {
    const float* shifts = p.row_shifts + (view * p.levels.count + p.levels.holding(column)) * p.rows;
#pragma unroll 4
    for (Int row = warp; row < p.rows; row += WARPS) total.add(p.scaled(view, row, column) + (p.first ? 0 : shifts[row]));
  }
  __shared__ float tops[WARPS][WARP], sums[WARPS][WARP];
  tops[warp][lane] = total.top;
  sums[warp][lane] = total.sum;
  __syncthreads();
  if (warp == 0 && column < width) {
    for (int other = 1; other < WARPS; ++other) total.add(tops[other][lane], sums[other][lane]);
    p.column_shifts[view * width + column] = p.log_prior.at(view, column) - total.log();
  }
}

// A team takes one level of one row.
extern "C" __global__ void sinkhorn_rows(const __grid_constant__ Sinkhorn p) {
  const Team team(p.team);
  if (team.task >= p.views * p.rows * p.levels.count) return;
  const Int level = team.task % p.levels.count, row = team.task / p.levels.count % p.rows;
  const Int view = team.task / p.levels.count / p.rows, width = p.levels.width();
  const Int begin = p.levels.start[level] + team.member, end = p.levels.start[level + 1];
  const float* shifts = p.column_shifts + view * width;

  ExpSum total;
#pragma unroll 4
  for (Int column = begin; column < end; column += team.size) total.add(p.scaled(view, row, column) + shifts[column]);
  total.merge(team);
  if (!p.out) {
    if (team.member == 0) p.row_shifts[(view * p.levels.count + level) * p.rows + row] = -total.log();
    return;
  }
  float* out = p.out + (view * p.rows + row) * width;
#pragma unroll 4
  for (Int column = begin; column < end; column += team.size) {
    out[column] = expf(p.scaled(view, row, column) + shifts[column] - total.top) / total.sum;
  }
}
