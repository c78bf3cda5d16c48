// Offers the kernels to XLA. It chooses the instructions, loops over runs, and shares out rows.
//
// Each array starts with `run_axes` axes that `vmap` added, of size 1 where it is not mapped.
// These threads are XLA's, so they treat denormal numbers as zero, as its own operations do.
#include <algorithm>
#include <atomic>
#include <memory>
#include <thread>
#include <vector>

#include "kernels.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;
using namespace kdjax;

namespace {

// A run's rows are cut into at most this many parts, whatever the number of threads.
constexpr Index kMostParts = 8;
// Waking a thread takes about as long as this many multiplications.
constexpr Index kWorthAThread = 1 << 19;

// Null if this processor cannot run those instructions.
const Kernel* find_kernel(std::string_view name, std::string_view instructions) {
#define KERNEL_IN(space) (name == "lstm" ? &space::lstm : &space::convolution)
#ifdef __x86_64__
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl");
  if (instructions == "avx2" && has_avx2) return KERNEL_IN(avx2);
  if (instructions == "avx512" && has_avx512) return KERNEL_IN(avx512);
#endif
  return instructions == "portable" ? KERNEL_IN(portable) : nullptr;
}

// Runs `task(0)` to `task(count - 1)`, and says whether there was memory for them all. The caller
// works too, and waits only for tasks that have begun, so a busy pool cannot hold it up.
template <class Task>
bool run_tasks(ffi::ThreadPool pool, Index threads, Index count, const Task& task) {
  struct Progress {
    std::atomic<Index> begun{0}, finished{0}, failed{0};
  };
  auto progress = std::make_shared<Progress>();
  auto work = [progress, count, &task] {
    for (Index index; (index = progress->begun++) < count; progress->finished++) {
      try {
        task(index);
      } catch (const std::bad_alloc&) {
        progress->failed++;
      }
    }
  };
  for (Index helper = 1; helper < std::min(threads, count); helper++)
    pool.Schedule([work] { work(); });
  work();
  while (progress->finished < count) std::this_thread::yield();
  return progress->failed == 0;
}

using Array = std::optional<ffi::AnyBuffer>;

struct Arrays {
  Array weights, x, lengths, saved, y, dweights, dx;
};

Index product(ffi::AnyBuffer::Dimensions sizes, size_t from, size_t to) {
  return std::accumulate(sizes.begin() + from, sizes.begin() + to, Index{1}, std::multiplies<>());
}

ffi::Error run(ffi::ThreadPool pool, ffi::Dictionary attributes, const Arrays& arrays) {
  const Kernel* kernel = find_kernel(*attributes.get<std::string_view>("kernel"),
                                     *attributes.get<std::string_view>("instructions"));
  if (!kernel) return ffi::Error::InvalidArgument("This program is for another processor.");
  const Index* sizes = attributes.get<ffi::Span<const Index>>("sizes")->begin();
  const Index run_axes = *attributes.get<Index>("run_axes");
  const auto shape = (arrays.dweights ? arrays.dweights : arrays.y)->dimensions();
  const Index runs = product(shape, 0, run_axes), rows = arrays.x->dimensions()[run_axes];
  const Index blocks = (rows + kBlockRows - 1) / kBlockRows;
  const Index parts = std::clamp<Index>(blocks, 1, kMostParts);
  const Index weights = arrays.weights->dimensions()[run_axes];

  auto locate = [&](const Array& array, Index run, Index row) -> float* {
    if (!array) return nullptr;
    const auto own = array->dimensions();
    Index offset = row * product(own, run_axes + 1, own.size());
    for (Index axis = run_axes - 1; axis >= 0; run /= shape[axis--])
      offset += run % shape[axis] % own[axis] * product(own, axis + 1, own.size());
    return static_cast<float*>(array->untyped_data()) + offset;
  };

  // Each part but the first has weight gradients of its own, which are added in order at the end.
  std::vector<std::vector<float>> partial(arrays.dweights ? runs * parts : 0);
  auto task = [&](Index index) {
    const Index run = index / parts, part = index % parts;
    const Index first = part * blocks / parts * kBlockRows;
    Rows some = {sizes,
                 std::min(rows, (part + 1) * blocks / parts * kBlockRows) - first,
                 locate(arrays.weights, run, 0),
                 locate(arrays.x, run, first),
                 reinterpret_cast<const std::int32_t*>(locate(arrays.lengths, run, first)),
                 locate(arrays.saved, run, first),
                 locate(arrays.y, run, first),
                 locate(arrays.dweights, run, 0),
                 locate(arrays.dx, run, first)};
    if (!arrays.dweights) return kernel->forward(some);
    if (part == 0) {
      std::fill_n(some.dweights, weights, 0.0f);
    } else {
      partial[index].resize(weights);
      some.dweights = partial[index].data();
    }
    kernel->backward(some);
  };
  const Index threads = std::min(pool.num_threads() / *attributes.get<Index>("devices"),
                                 runs * rows * kernel->cost(sizes).multiplications / kWorthAThread);
  if (!run_tasks(pool, threads, runs * parts, task))
    return ffi::Error(ffi::ErrorCode::kResourceExhausted, "Out of memory in a native kernel.");
  for (size_t index = 0; index < partial.size(); index++) {
    float* total = locate(arrays.dweights, index / parts, 0);
    std::transform(partial[index].begin(), partial[index].end(), total, total, std::plus<>());
  }
  return ffi::Error::Success();
}

using Input = ffi::AnyBuffer;
using Output = ffi::Result<ffi::AnyBuffer>;

Array written(std::optional<Output> output) { return output ? Array(**output) : std::nullopt; }

ffi::Error forward(ffi::ThreadPool pool, ffi::Dictionary attributes, Input weights, Input x,
                   Array lengths, Output y, std::optional<Output> saved) {
  return run(pool, attributes, {weights, x, lengths, written(saved), *y, {}, {}});
}

ffi::Error backward(ffi::ThreadPool pool, ffi::Dictionary attributes, Input saved, Input dy,
                    Input weights, Input x, Array lengths, Output dweights,
                    std::optional<Output> dx) {
  return run(pool, attributes, {weights, x, lengths, saved, dy, *dweights, written(dx)});
}

// Both handlers end with the weights, the rows, any lengths, and one or two results.
template <class Binding> auto with_operands(Binding&& binding) {
  using Any = ffi::AnyBuffer;
  return std::move(binding).template Arg<Any>().template Arg<Any>().template OptionalArg<Any>()
      .template Ret<Any>().template OptionalRet<Any>();
}

auto with_context() { return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Attrs(); }

}  // namespace

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(kdjax_forward, forward, with_operands(with_context()));
XLA_FFI_DEFINE_HANDLER_SYMBOL(kdjax_backward, backward,
                              with_operands(with_context().Arg<Input>().Arg<Input>()));

extern "C" bool kdjax_can_run(const char* instructions) {
  return find_kernel("lstm", instructions);
}

extern "C" Index kdjax_saved_floats(const char* kernel, const Index* sizes) {
  return find_kernel(kernel, "portable")->cost(sizes).saved_floats;
}
#pragma GCC visibility pop
