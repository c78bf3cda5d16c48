// A stack of LSTM layers. A block of rows goes through the whole stack while it is in cache.
//
// `sizes` is steps, features, whether to return every step's state, layers, and then each layer's
// hidden units and directions. The weights are each cell's input kernel, recurrent kernel and bias,
// one cell after another.
#include "vectors.h"

namespace kdjax::INSTRUCTIONS {
namespace {

// The backward pass keeps the gates' gradients for as many steps as fit in this many floats, and
// then multiplies them all at once.
constexpr Index kChunkFloats = 4096;
// A long sequence's records outgrow the cache, so they are fetched this many steps early.
constexpr Index kStepsAhead = 3;

// A minimax rational function, within 3e-7 of tanh, relatively. It is exactly 1 at the limit.
// Several values go through it side by side, as each is one long chain of dependent operations.
template <class V, int N> INLINE void apply_tanh(V (&x)[N]) {
  constexpr float kNumerator[] = {1.4711385e-8f, 2.15552755e-5f, 3.55208316e-3f, 0.134283528f, 1};
  constexpr float kDenominator[] = {8.32127284e-7f, 3.37866251e-4f, 0.026091123f, 0.467616796f, 1};
  // GCC turns these comparisons into minimum and maximum only if it cannot see the limit.
  static const volatile float kLimit = 8.141875f;
  V high = broadcast<V>(kLimit), low = -high, square[N], p[N], q[N];
  UNROLL for (int n = 0; n < N; n++) {
    x[n] = high < x[n] ? high : x[n];  // in this order, NaN stays NaN
    x[n] = x[n] < low ? low : x[n];
    square[n] = x[n] * x[n];
    p[n] = broadcast<V>(kNumerator[0]);
    q[n] = broadcast<V>(kDenominator[0]);
  }
  UNROLL for (int k = 1; k < 5; k++)
    UNROLL for (int n = 0; n < N; n++) {
      p[n] = p[n] * square[n] + kNumerator[k];
      q[n] = q[n] * square[n] + kDenominator[k];
    }
  UNROLL for (int n = 0; n < N; n++) x[n] = x[n] * p[n] / q[n];
}

// The rows that go through the stack together.
struct Block {
  Index rows, steps = 0, lengths[kBlockRows];

  Block(const Rows& all, Index first) : rows(min(kBlockRows, all.count - first)) {
    const Index longest = all.sizes[0];
    for (Index row = 0; row < rows; row++) {
      lengths[row] = all.lengths ? max(0, min(all.lengths[first + row], longest)) : longest;
      steps = max(steps, lengths[row]);
    }
  }
};

// A layer's sizes, and its offsets into the weights and into what is saved for one row. A block
// scales the latter by its number of rows. Sequences are [steps, rows, width].
struct Layer {
  Index features, hidden, directions;
  Index weights, input, output, records;

  Index width() const { return hidden * directions; }
  Index cell_weights() const { return (features + hidden + 1) * 4 * hidden; }
};

// What a step of a cell saves: the gates, [rows, 4H], then c and tanh(c), each [rows, H].
constexpr Index kRecord = 6;

struct Stack {
  Index steps, features, every_step, depth, weights = 0, saved, widest, most_weights = 0;
  Scratch<Layer> layers;

  // Without `keep`, the steps of a cell share one record.
  Stack(const Index* sizes, bool keep)
      : steps(sizes[0]), features(sizes[1]), every_step(sizes[2]), depth(sizes[3]), layers(depth) {
    saved = padded(steps * features);
    widest = padded(features);
    for (Index index = 0, input = 0, width = features; index < depth; index++) {
      Layer& layer = layers[index];
      layer = {width, sizes[4 + 2 * index], sizes[5 + 2 * index], weights, input};
      width = layer.width();
      input = layer.output = saved + width;  // with a step of zeros on either side
      layer.records = saved + (steps + 2) * width;
      saved = layer.records + (keep ? steps : 1) * kRecord * width;
      weights += layer.directions * layer.cell_weights();
      widest = max(widest, width);
      most_weights = max(most_weights, (padded(layer.features) + layer.hidden) * 4 * layer.hidden);
    }
  }
  const Layer& last() const { return layers[depth - 1]; }
  Index y_floats() const { return (every_step ? steps : 1) * last().width(); }
};

// One direction of one layer, on one block.
struct Cell {
  const Block& block;
  Index rows, features, hidden, width, direction;
  Index weights;  // an offset, as it serves for their gradients too
  const float* x;
  float *h, *records;
  Index record_step;

  Cell(const Block& block, const Layer& layer, Index direction, float* saved, bool keep)
      : block(block), rows(block.rows), features(layer.features), hidden(layer.hidden),
        width(layer.width()), direction(direction),
        weights(layer.weights + direction * layer.cell_weights()),
        x(saved + rows * layer.input), h(saved + rows * layer.output + direction * hidden),
        record_step(keep ? block.rows * kRecord * hidden : 0) {
    records = saved + block.rows * layer.records + direction * block.steps * record_step;
  }
  Index time(Index step) const { return direction ? block.steps - 1 - step : step; }
  const float* x_at(Index t) const { return x + t * rows * features; }
  float* h_at(Index t) const { return h + t * rows * width; }
  float* h_before(Index t) const { return h_at(direction ? t + 1 : t - 1); }
  float* gates(Index step) const { return records + step * record_step; }
  float* c(Index step) const { return gates(step) + rows * 4 * hidden; }
  float* tanh_c(Index step) const { return c(step) + rows * hidden; }
};

// Calls `visit` with a cell whose sizes the compiler knows, if they are the commonest ones. The
// products of a small cell are so short that working out addresses takes much of their time.
// The template's arguments are pairs of features and hidden units.
template <Index F, Index H, Index... Others, class Visit>
__attribute__((flatten)) void with_constant_sizes(Cell cell, Visit visit) {
  if (cell.rows == kBlockRows && cell.features == F && cell.hidden == H && cell.width == H) {
    cell.rows = kBlockRows, cell.features = F, cell.hidden = cell.width = H;
    visit(cell);
  } else if constexpr (sizeof...(Others) > 0) {
    with_constant_sizes<Others...>(cell, visit);
  } else {
    visit(cell);
  }
}
template <class Visit> void specialised(const Cell& cell, Visit visit) {
  with_constant_sizes<1, 8, 8, 8, 1, 16, 16, 16>(cell, visit);
}

// Activates a step's gates in place, and finds the new state.
template <class V> void activate(const Cell& cell, Index step) {
  const Index H = cell.hidden, rows = cell.rows, t = cell.time(step);
  float *gates = cell.gates(step), *c = cell.c(step), *tanh_c = cell.tanh_c(step);
  float* h = cell.h_at(t);
  const float* c_before = cell.c(max(0, step - 1));
  const float* soon = cell.gates(min(step + kStepsAhead, cell.block.steps - 1));
  for (Index row = 0; row < rows; row++) {
    if (t >= cell.block.lengths[row]) {  // Shut gates leave a zero state and pass no gradient.
      clear(gates + row * 4 * H, 4 * H);
      clear(c + row * H, H);
      continue;
    }
    for (Index unit = 0; unit < H; unit += kLanes<V>) {
      float* at = gates + row * 4 * H + unit;
      prefetch<kRecord * kLanes<V>>(soon + kRecord * (row * H + unit));
      V z[4];  // sigmoid(z) = (tanh(z / 2) + 1) / 2
      UNROLL for (int k = 0; k < 4; k++) z[k] = load<V>(at + k * H) * (k == 2 ? 1 : 0.5f);
      apply_tanh(z);
      UNROLL for (int k = 0; k < 4; k++) {
        if (k != 2) z[k] = z[k] * 0.5f + 0.5f;
        store(at + k * H, z[k]);
      }
      V before = step ? load<V>(c_before + row * H + unit) : V{};
      store(c + row * H + unit, z[1] * before + z[0] * z[2]);
    }
  }
  // Four rows at a time. A short block repeats its last row.
  const Index width = cell.width;
  for (Index unit = 0; unit < H; unit += kLanes<V>)
    for (Index first = 0; first < rows; first += 4) {
      V squashed[4];
      UNROLL for (int k = 0; k < 4; k++)
        squashed[k] = load<V>(c + min(first + k, rows - 1) * H + unit);
      apply_tanh(squashed);
      UNROLL for (int k = 0; k < 4; k++) {
        Index row = min(first + k, rows - 1);
        store(tanh_c + row * H + unit, squashed[k]);
        store(h + row * width + unit, squashed[k] * load<V>(gates + (row * 4 + 3) * H + unit));
      }
    }
}

void forward_cell(const Cell& cell, const float* weights) {
  const Index F = cell.features, H = cell.hidden, G = 4 * H, width = cell.width;
  const float *input_kernel = weights + cell.weights, *recurrent_kernel = input_kernel + F * G;
  for (Index step = 0; step < cell.block.steps; step++) {
    const float *x = cell.x_at(cell.time(step)), *h = cell.h_before(cell.time(step));
    tiles(cell.rows, G, [=, gates = cell.gates(step)](auto z) {
      z.read(recurrent_kernel + H * G, Stride{0});
      z.add_product(x, Stride{F}, Stride{1}, input_kernel, G, F);
      z.add_product(h, Stride{width}, Stride{1}, recurrent_kernel, G, H);
      z.write(gates, Stride{G});
    });
    H % LANES ? activate<Narrow>(cell, step) : activate<Wide>(cell, step);
  }
}

// Pulls the gradients of a step's new state back to its gates' inputs, `dz`, and to the old `c`.
template <class V>
void pull_back(const Cell& cell, Index step, const float* dh, float* dc, float* dz, float* dbias) {
  const Index H = cell.hidden, rows = cell.rows, width = cell.width;
  const float *gates = cell.gates(step), *tanh_c = cell.tanh_c(step), *c = cell.c(max(0, step - 1));
  const float *soon = cell.gates(max(0, step - kStepsAhead)), *h = cell.h_before(cell.time(step));
  for (Index unit = 0; unit < H; unit += kLanes<V>) {
    V sums[4] = {};
    for (Index row = 0; row < rows; row++) {
      const Index state = row * H + unit, gate = row * 4 * H + unit;
      prefetch<kRecord * kLanes<V>>(soon + kRecord * (unit * rows + row * kLanes<V>));
      prefetch<1>(h + row * width + unit);
      V i = load<V>(gates + gate), f = load<V>(gates + gate + H);
      V g = load<V>(gates + gate + 2 * H), o = load<V>(gates + gate + 3 * H);
      V squashed = load<V>(tanh_c + state), before = step ? load<V>(c + state) : V{};
      V through_o = load<V>(dh + row * width + unit) * o;
      V memory = load<V>(dc + state) + through_o * (1 - squashed * squashed);
      V through_i = memory * i, through_f = memory * f;
      V d[] = {through_i * g * (1 - i), through_f * before * (1 - f), through_i * (1 - g * g),
               through_o * squashed * (1 - o)};
      store(dc + state, through_f);
      UNROLL for (int k = 0; k < 4; k++) store(dz + gate + k * H, d[k]), sums[k] += d[k];
    }
    UNROLL for (int k = 0; k < 4; k++)
      store(dbias + k * H + unit, load<V>(dbias + k * H + unit) + sums[k]);
  }
}

// Adds to `dweights`, and to `dx`, [steps, rows, padded(F)], unless that is null. `dh` is laid
// out as the layer's output, and is used up. `transposed` is the two kernels, transposed.
void backward_cell(const Cell& cell, const float* transposed, float* dh, float* dx,
                   float* dweights) {
  const Index F = cell.features, H = cell.hidden, G = 4 * H, width = cell.width;
  const Index rows = cell.rows, chunk = max(4, kChunkFloats / (kBlockRows * G));
  Scratch<> dc(rows * H), gate_gradients(chunk * rows * G);
  clear(dc, rows * H);
  dweights += cell.weights;
  dh += cell.direction * H;
  for (Index end = cell.block.steps; end > 0; end -= chunk) {
    const Index start = max(0, end - chunk), earliest = min(cell.time(start), cell.time(end - 1));
    for (Index step = end - 1; step >= start; step--) {
      float* dz = gate_gradients + (cell.time(step) - earliest) * rows * G;
      float *dh_now = dh + cell.time(step) * rows * width, *dbias = dweights + (F + H) * G;
      if (H % LANES) pull_back<Narrow>(cell, step, dh_now, dc, dz, dbias);
      else pull_back<Wide>(cell, step, dh_now, dc, dz, dbias);
      if (step == 0) break;
      tiles(rows, H, [=, before = dh + cell.time(step - 1) * rows * width](auto tile) {
        tile.read(before, Stride{width});
        tile.add_product(dz, Stride{G}, Stride{1}, transposed, H, G);
        tile.write(before, Stride{width});
      });
    }
    const float* dz = gate_gradients;
    const Index count = (end - start) * rows;
    auto add_kernel_gradient = [=](float* to, const float* operands, Index size, Index stride) {
      tiles(size, G, [=](auto tile) {
        tile.read(to, Stride{G});
        tile.add_product(operands, Stride{1}, Stride{stride}, dz, G, count);
        tile.write(to, Stride{G});
      });
    };
    add_kernel_gradient(dweights, cell.x_at(earliest), F, F);
    add_kernel_gradient(dweights + F * G, cell.h_before(earliest), H, width);
    if (!dx) continue;
    const Index size = padded(F);
    tiles(count, size, [=, to = dx + earliest * rows * size](auto tile) {
      tile.read(to, Stride{size});
      tile.add_product(dz, Stride{G}, Stride{1}, transposed + G * H, size, G);
      tile.write(to, Stride{size});
    });
  }
}

// Calls `visit` with the offsets of each state that is returned: in `y`, and in the last layer's output.
template <class Visit> void returned_states(const Block& block, const Stack& stack, Visit visit) {
  const Layer& layer = stack.last();
  for (Index row = 0; row < block.rows; row++)
    for (Index direction = 0; direction < layer.directions && block.lengths[row]; direction++) {
      const Index at = row * layer.width() + direction * layer.hidden;
      const Index step = block.rows * layer.width(), in_y = row * stack.y_floats() + direction * layer.hidden;
      if (stack.every_step)
        for (Index t = 0; t < block.lengths[row]; t++) visit(in_y + t * layer.width(), at + t * step);
      else
        visit(in_y, at + (direction ? 0 : block.lengths[row] - 1) * step);
    }
}

void forward(const Rows& all) {
  const bool keep = all.saved;
  const Stack stack(all.sizes, keep);
  const Layer& last = stack.last();
  const Index T = stack.steps, F = stack.features;
  Scratch<> unsaved(keep ? 0 : kBlockRows * stack.saved);
  clear(all.y, all.count * stack.y_floats());
  for (Index first = 0; first < all.count; first += kBlockRows) {
    const Block block(all, first);
    float* saved = keep ? all.saved + first * stack.saved : unsaved;
    for (Index row = 0; row < block.rows; row++)
      for (Index t = 0; t < block.steps; t++) {
        float* to = saved + (t * block.rows + row) * F;
        t < block.lengths[row] ? copy(to, all.x + ((first + row) * T + t) * F, F) : clear(to, F);
      }
    for (Index index = 0; index < stack.depth; index++) {
      const Layer& layer = stack.layers[index];
      const Index step = block.rows * layer.width();
      clear(saved + block.rows * layer.output - step, step);
      clear(saved + block.rows * layer.output + block.steps * step, step);
      for (Index direction = 0; direction < layer.directions; direction++)
        specialised(Cell(block, layer, direction, saved, keep),
                    [&](const Cell& cell) { forward_cell(cell, all.weights); });
    }
    const float* output = saved + block.rows * last.output;
    returned_states(block, stack, [&](Index in_y, Index in_output) {
      copy(all.y + first * stack.y_floats() + in_y, output + in_output, last.hidden);
    });
  }
}

void backward(const Rows& all) {
  const Stack stack(all.sizes, true);
  const Layer& last = stack.last();
  const Index T = stack.steps, F = stack.features, sequence = T * kBlockRows * stack.widest;
  Scratch<> gradients(2 * sequence), transposed(stack.most_weights);
  if (all.dx) clear(all.dx, all.count * T * F);
  for (Index first = 0; first < all.count; first += kBlockRows) {
    const Block block(all, first);
    float *dh = gradients, *dx = gradients + sequence;
    clear(dh, block.steps * block.rows * last.width());
    returned_states(block, stack, [&](Index in_y, Index in_output) {
      copy(dh + in_output, all.y + first * stack.y_floats() + in_y, last.hidden);
    });
    for (Index index = stack.depth - 1; index >= 0; index--) {
      const Layer& layer = stack.layers[index];
      const Index H = layer.hidden, G = 4 * H;
      const bool wants_dx = index > 0 || all.dx;
      if (wants_dx) clear(dx, block.steps * block.rows * padded(layer.features));
      for (Index direction = 0; direction < layer.directions; direction++) {
        const Cell cell(block, layer, direction, all.saved + first * stack.saved, true);
        transpose(transposed, all.weights + cell.weights + layer.features * G, H, G);
        if (wants_dx) transpose(transposed + G * H, all.weights + cell.weights, layer.features, G);
        specialised(cell, [&](const Cell& cell) {
          backward_cell(cell, transposed, dh, wants_dx ? dx : nullptr, all.dweights);
        });
      }
      float* used = dh;
      dh = dx, dx = used;
    }
    for (Index row = 0; all.dx && row < block.rows; row++)
      for (Index t = 0; t < block.lengths[row]; t++)
        copy(all.dx + ((first + row) * T + t) * F, dh + (t * block.rows + row) * padded(F), F);
  }
}

RowCost cost(const Index* sizes) {
  const Stack stack(sizes, true);
  return {stack.saved, stack.steps * stack.weights};
}

}  // namespace

const Kernel lstm = {cost, forward, backward};

}  // namespace kdjax::INSTRUCTIONS
