// A convolution of images, [height, width, channels], optionally depthwise or followed by 2x2 max
// pooling. A series is an image of height 1.
//
// It is a matrix product of the image's patches and the kernel. The patches are never copied out:
// element k of patch m is at `patches[m] + taps[k]` in the image.
#include "vectors.h"

namespace kdjax::INSTRUCTIONS {
namespace {

// The weights' gradient takes this many positions at a time, so that they stay in the cache.
constexpr Index kChunkPositions = 128;

struct Sizes {
  Index height, width, channels, kernel_height, kernel_width, outputs;
  Index dilation;   // along the width
  Index padding;    // the zeros added to the width, with the odd one at the end
  Index depthwise;  // if so, the kernel is [kernel_width, channels], and the height is 1
  Index pooled;

  Index padded_width() const { return width + padding; }
  Index even_if_pooled(Index size) const { return pooled ? size / 2 * 2 : size; }
  Index out_height() const { return even_if_pooled(height - kernel_height + 1); }
  Index out_width() const { return even_if_pooled(padded_width() - (kernel_width - 1) * dilation); }
  Index positions() const { return out_height() * out_width(); }
  Index tap_channels() const { return depthwise ? 1 : channels; }
  Index depth() const { return kernel_height * kernel_width * tap_channels(); }
  Index x_floats() const { return height * width * channels; }
  Index y_floats() const { return positions() * outputs / (pooled ? 4 : 1); }
};

// Offsets into a padded image with `pixel` floats a pixel. A pooling window's four positions are
// consecutive.
struct Offsets {
  Scratch<Index> patches, taps;

  Offsets(const Sizes& s, Index pixel) : patches(s.positions()), taps(s.depth()) {
    const Index window = s.pooled ? 2 : 1, line = s.padded_width();
    Index *patch = patches, *tap = taps;
    for (Index top = 0; top < s.out_height(); top += window)
      for (Index left = 0; left < s.out_width(); left += window)
        for (Index corner = 0; corner < window * window; corner++)
          *patch++ = ((top + corner / 2) * line + left + corner % 2) * pixel;
    for (Index i = 0; i < s.kernel_height; i++)
      for (Index j = 0; j < s.kernel_width; j++)
        for (Index channel = 0; channel < s.tap_channels(); channel++)
          *tap++ = (i * line + j * s.dilation) * pixel + channel;
  }
};

// Holds one image at a time, with zeros at either end of its lines.
class Margins {
 public:
  Margins(Index lines, Index line, Index before, Index after)
      : lines_(lines), line_(line), before_(before), margin_(before + after),
        image_(margin_ ? lines * (line + margin_) : 0) {
    if (margin_) clear(image_, lines * (line + margin_));
  }
  const float* around(const float* image) const {
    for (Index i = 0; margin_ && i < lines_; i++)
      copy(image_ + i * (line_ + margin_) + before_, image + i * line_, line_);
    return margin_ ? image_ : image;
  }

 private:
  Index lines_, line_, before_, margin_;
  Scratch<> image_;
};

Margins input_margins(const Sizes& s) {
  const Index C = s.channels;
  return {s.height, s.width * C, s.padding / 2 * C, (s.padding + 1) / 2 * C};
}

// c = a @ b, or c += a @ b, where a[m, k] is at rows[m] + columns[k], and b and c are dense.
void multiply(const Sizes& s, float* c, bool add, const float* a, const Index* rows, Index height,
              const Index* columns, Index depth, const float* b) {
  tiles(height, s.outputs, [=, width = s.outputs, depthwise = s.depthwise](auto tile) {
    if (add) tile.read(c, Stride{width});
    if (depthwise) tile.add_columnwise(a, rows, columns, b, width, depth);
    else tile.add_product(a, rows, columns, b, width, depth);
    tile.write(c, Stride{width});
  });
}

// Takes the largest of each window, or any NaN, and notes the first corner that has it.
void pool(const float* windows, Index count, Index outputs, float* largest, float* corners) {
  for (Index window = 0; window < count; window++)
    for (Index channel = 0; channel < outputs; channel += kLanes<Narrow>) {
      const float* from = windows + 4 * window * outputs + channel;
      Narrow best = load<Narrow>(from), chosen = {};
      UNROLL for (int corner = 1; corner < 4; corner++) {
        const Narrow value = load<Narrow>(from + corner * outputs);
        const auto wins = (value > best) | (value != value);
        best = wins ? value : best;
        chosen = wins ? broadcast<Narrow>(corner) : chosen;
      }
      store(largest + window * outputs + channel, best);
      if (corners) store(corners + window * outputs + channel, chosen);
    }
}

void unpool(float* windows, Index count, Index outputs, const float* dy, const float* corners) {
  for (Index window = 0; window < count; window++)
    for (Index channel = 0; channel < outputs; channel += kLanes<Narrow>) {
      const Narrow gradient = load<Narrow>(dy + window * outputs + channel);
      const Narrow chosen = load<Narrow>(corners + window * outputs + channel);
      UNROLL for (int corner = 0; corner < 4; corner++)
        store(windows + (4 * window + corner) * outputs + channel,
              chosen == broadcast<Narrow>(corner) ? gradient : Narrow{});
    }
}

Sizes read_sizes(const Index* sizes) {
  Sizes s;
  std::memcpy(&s, sizes, sizeof s);
  return s;
}

void forward(const Rows& rows) {
  const Sizes s = read_sizes(rows.sizes);
  const Offsets offsets(s, s.channels);
  const Margins margins = input_margins(s);
  Scratch<> windows(s.pooled ? s.positions() * s.outputs : 0);
  for (Index row = 0; row < rows.count; row++) {
    float* y = rows.y + row * s.y_floats();
    float* corners = rows.saved ? rows.saved + row * s.y_floats() : nullptr;
    multiply(s, s.pooled ? windows : y, false, margins.around(rows.x + row * s.x_floats()),
             offsets.patches, s.positions(), offsets.taps, s.depth(), rows.weights);
    if (s.pooled) pool(windows, s.positions() / 4, s.outputs, y, corners);
  }
}

// Calls `visit` with each row's index and the gradient of its convolution, before any pooling.
template <class Visit> void each_gradient(const Sizes& s, const Rows& rows, Visit visit) {
  Scratch<> windows(s.pooled ? s.positions() * s.outputs : 0);
  for (Index row = 0; row < rows.count; row++) {
    const float* dy = rows.y + row * s.y_floats();
    if (s.pooled)
      unpool(windows, s.positions() / 4, s.outputs, dy, rows.saved + row * s.y_floats());
    visit(row, s.pooled ? windows : dy);
  }
}

// Each tap adds its share of every position's gradient to the pixel that it read.
void input_gradient(const Sizes& s, const Rows& rows) {
  const Index pixel = padded(s.channels), taps = s.kernel_height * s.kernel_width;
  const Index outputs = s.outputs, image = s.height * s.padded_width() * pixel;
  const Offsets offsets(s, pixel);
  Scratch<> transposed(taps * outputs * pixel), dx(image);
  for (Index tap = 0; tap < taps; tap++)
    transpose(transposed + tap * outputs * pixel, rows.weights + tap * s.channels * outputs,
              s.channels, outputs);
  each_gradient(s, rows, [&](Index row, const float* dy) {
    clear(dx, image);
    for (Index tap = 0; tap < taps; tap++) {
      float* to = dx + offsets.taps[tap * s.channels];
      const float* kernel = transposed + tap * outputs * pixel;
      const Index* patches = offsets.patches;
      tiles(s.positions(), pixel, [=](auto tile) {
        tile.read(to, patches);
        tile.add_product(dy, Stride{outputs}, Stride{1}, kernel, pixel, outputs);
        tile.write(to, patches);
      });
    }
    for (Index i = 0; i < s.height; i++)
      for (Index j = 0; j < s.width; j++)
        copy(rows.dx + row * s.x_floats() + (i * s.width + j) * s.channels,
             dx + (i * s.padded_width() + j + s.padding / 2) * pixel, s.channels);
  });
}

// With one product a tap, adding shares would be slow. This convolves with the reversed kernel.
void depthwise_input_gradient(const Sizes& s, const Rows& rows) {
  const Index reach = (s.kernel_width - 1) * s.dilation, C = s.channels;
  const Margins margins(1, s.positions() * C, reach * C, reach * C);
  Scratch<Index> patches(s.width), taps(s.kernel_width);
  for (Index j = 0; j < s.width; j++) patches[j] = (j + s.padding / 2) * C;
  for (Index j = 0; j < s.kernel_width; j++) taps[j] = (reach - j * s.dilation) * C;
  each_gradient(s, rows, [&](Index row, const float* dy) {
    multiply(s, rows.dx + row * s.x_floats(), false, margins.around(dy), patches, s.width, taps,
             s.kernel_width, rows.weights);
  });
}

void backward(const Rows& rows) {
  const Sizes s = read_sizes(rows.sizes);
  const Offsets offsets(s, s.channels);
  const Margins margins = input_margins(s);
  each_gradient(s, rows, [&](Index row, const float* dy) {
    const float* x = margins.around(rows.x + row * s.x_floats());
    for (Index first = 0; first < s.positions(); first += kChunkPositions)
      multiply(s, rows.dweights, true, x, offsets.taps, s.depth(), offsets.patches + first,
               min(kChunkPositions, s.positions() - first), dy + first * s.outputs);
  });
  if (rows.dx) s.depthwise ? depthwise_input_gradient(s, rows) : input_gradient(s, rows);
}

RowCost cost(const Index* sizes) {
  const Sizes s = read_sizes(sizes);
  return {s.pooled ? s.y_floats() : 0, s.positions() * s.depth() * s.outputs};
}

}  // namespace

const Kernel convolution = {cost, forward, backward};

}  // namespace kdjax::INSTRUCTIONS
