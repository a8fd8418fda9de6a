// Soft cross-entropy with a temperature a row. A team streams through one segment of one row, so no
// probabilities are ever stored: the backward pass rebuilds them from three numbers.

struct CrossEntropy {
  Strided logits, targets, temperatures;
  Segments segments;
  Int target_start[MAX_SEGMENTS];
  Int rows, team;
  float* saved;      // (rows, segments, 3): the highest scaled logit, the sum of exponentials, the target's sum
  Strided upstream;  // (rows, segments), in the backward pass
  float* out;        // (rows, segments) of losses, or (rows, columns) of gradients
};

struct Piece {
  Int row, segment, begin, end, to_target;
  float sharpness;

  __device__ Piece(const CrossEntropy& p, const Team& team)
      : row(team.task / p.segments.count),
        segment(team.task % p.segments.count),
        begin(p.segments.start[segment] + team.member),
        end(p.segments.start[segment + 1]),
        to_target(p.target_start[segment] - p.segments.start[segment]),
        sharpness(1 / p.temperatures.at(row)) {}

  // Never fused into a subtraction, so that both passes round a logit alike.
  __device__ float scaled(const CrossEntropy& p, Int column) const {
    return __fmul_rn(p.logits.at(row, column), sharpness);
  }
};

extern "C" __global__ void cross_entropy(const __grid_constant__ CrossEntropy p) {
  const Team team(p.team);
  if (team.task >= p.rows * p.segments.count) return;
  const Piece piece(p, team);
  ExpSum total;
  float mass = 0, agreement = 0;
#pragma unroll 4
  for (Int column = piece.begin; column < piece.end; column += team.size) {
    const float logit = piece.scaled(p, column), target = p.targets.at(piece.row, column + piece.to_target);
    total.add(logit);
    mass += target;
    agreement += target * logit;
  }
  total.merge(team);
  mass = team.sum(mass);
  agreement = team.sum(agreement);
  if (team.member == 0) {
    p.out[team.task] = (mass * total.top - agreement) + mass * logf(total.sum);
    p.saved[3 * team.task] = total.top;
    p.saved[3 * team.task + 1] = total.sum;
    p.saved[3 * team.task + 2] = mass;
  }
}

extern "C" __global__ void cross_entropy_backward(const __grid_constant__ CrossEntropy p) {
  const Team team(p.team);
  if (team.task >= p.rows * p.segments.count) return;
  const Piece piece(p, team);
  const float top = p.saved[3 * team.task], scale = p.saved[3 * team.task + 2] / p.saved[3 * team.task + 1];
  const float weight = p.upstream.at(piece.row, piece.segment) * piece.sharpness;
  float* __restrict__ out = p.out + piece.row * p.segments.width();
#pragma unroll 4
  for (Int column = piece.begin; column < piece.end; column += team.size) {
    const float target = p.targets.at(piece.row, column + piece.to_target);
    out[column] = weight * (scale * expf(piece.scaled(p, column) - top) - target);
  }
}
