#include "handlers/record/gradients.h"

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

#include <map>
#include <unordered_set>

#include "grad/taps.h"
#include "intercept/internal_ops_guard.h"
#include "intercept/tensors.h"

namespace freebench::record {

namespace autograd = torch::autograd;
using autograd::variable_list;

class Gradients::Tapping : public std::enable_shared_from_this<Tapping> {
 public:
  /// Which of a node's outgoing gradients goes to which source.
  using Exits = std::vector<std::pair<std::size_t, std::size_t>>;

  Tapping(SkipCounter& counter, std::shared_ptr<Reader> reader)
      : counter_(counter), reader_(std::move(reader)) {}

  void expect_entry() { ++entries_; }
  void expect(const Exits& exits) {
    ++exits_;
    for (const auto& [edge, source] : exits) ++sums_[source].parts;
  }

  void enter(const std::vector<grad::Tap>& taps, const variable_list& gradients) {
    on_node(entered_, [&] {
      for (const grad::Tap& tap : taps) {
        const at::Tensor& whole = gradients[tap.gradient];
        if (whole.defined())
          reader_->of_result(tap.result, intercept::skip_reason(whole) ? whole : tap.cotangent(gradients));
      }
    });
  }

  void leave(const Exits& exits, const variable_list& gradients) {
    on_node(exited_, [&] {
      for (const auto& [edge, source] : exits) {
        Sum& sum = sums_[source];
        const at::Tensor& part = gradients[edge];
        if (part.defined() && sum.parts > 1 && !intercept::skip_reason(part)) {
          sum.total = sum.total.defined() ? sum.total.add(part) : part.tensor_data();
        } else if (part.defined()) {
          reader_->of_source(source, part);
        }
      }
    });
  }

  void miss() {
    const std::scoped_lock lock(mutex_);
    if (reader_) counter_.skipped(Skip::kNoBackward);
  }

  void flush(bool disarm) {
    const std::scoped_lock lock(mutex_);
    if (reader_ && entered_ + exited_ > 0) finish();
    if (disarm) reader_.reset();
  }

 private:
  struct Sum {
    int parts = 0;
    at::Tensor total;
  };

  void on_node(int& count, const auto& work) {
    const std::scoped_lock lock(mutex_);
    if (!reader_) return;  // and then the counter may be gone
    attempt(counter_, "a gradient", [&] {
      const intercept::InternalOpsGuard internal;
      ++count;
      unfinished_ = shared_from_this();
      work();
      if (exits_ > 0 ? exited_ == exits_ : entered_ == entries_) finish();
    });
  }

  void finish() {
    entered_ = exited_ = 0;
    unfinished_.reset();
    for (auto& [source, sum] : sums_) {
      if (sum.total.defined()) reader_->of_source(source, std::exchange(sum.total, at::Tensor()));
    }
    reader_->finish();
  }

  SkipCounter& counter_;
  std::mutex mutex_;
  std::shared_ptr<Reader> reader_;
  std::shared_ptr<Tapping> unfinished_;  // itself, in case the graph dies before flush()
  std::map<std::size_t, Sum> sums_;
  int entries_ = 0, entered_ = 0, exits_ = 0, exited_ = 0;  // nodes: in all, and so far in this pass
};

namespace {

using Tapping = Gradients::Tapping;

struct EntryHook final : autograd::FunctionPreHook {
  EntryHook(std::shared_ptr<Tapping> owner, std::vector<grad::Tap> own)
      : tapping(std::move(owner)), taps(std::move(own)) {
    tapping->expect_entry();
  }
  variable_list operator()(const variable_list& gradients) override {
    tapping->enter(taps, gradients);
    return gradients;
  }
  /// Compiled autograd refuses a hook without this, and does not call the hook.
  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs& /*args*/) const override { tapping->miss(); }
  std::shared_ptr<Tapping> tapping;
  std::vector<grad::Tap> taps;
};

struct ExitHook final : autograd::FunctionPostHook {
  ExitHook(std::shared_ptr<Tapping> owner, Tapping::Exits own)
      : tapping(std::move(owner)), exits(std::move(own)) {
    tapping->expect(exits);
  }
  variable_list operator()(const variable_list& gradients, const variable_list& /*incoming*/) override {
    tapping->leave(exits, gradients);
    return gradients;
  }
  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs& /*args*/) const override {}
  std::shared_ptr<Tapping> tapping;
  Tapping::Exits exits;
};

using Edge = std::pair<const void*, std::uint32_t>;

Edge edge_of(const Source& source) {
  // A view gets a new node when it is used after a write to its base.
  const Source now(source.tensor);
  const Source& used = now.version == source.version ? now : source;
  if (used.node != nullptr) return {used.node, used.output};
  return {autograd::impl::try_get_grad_accumulator(source.tensor).get(), 0};
}

}  // namespace

Source::Source(const at::Tensor& given) : tensor(given) {
  // grad_fn() might make a node, which only the program may do.
  if (const autograd::AutogradMeta* meta =
          given.requires_grad() ? autograd::impl::get_autograd_meta(given) : nullptr) {
    node = meta->grad_fn_.get();
    output = meta->output_nr_;
    version = given.is_inference() ? 0 : given._version();
  }
}

std::shared_ptr<Tapping> Gradients::make(std::shared_ptr<Reader> reader) {
  auto tapping = std::make_shared<Tapping>(counter_, std::move(reader));
  const std::scoped_lock lock(mutex_);
  if (tappings_.size() >= next_cleaning_) {
    std::erase_if(tappings_, [](const auto& each) { return each.expired(); });
    next_cleaning_ = (2 * tappings_.size()) + 1024;
  }
  tappings_.push_back(tapping);
  return tapping;
}

std::shared_ptr<Tapping> Gradients::tap(std::span<const Source> sources, std::span<const at::Tensor> results,
                                        std::uint64_t first_node, std::shared_ptr<Reader> reader) {
  auto taps = grad::taps_of(results, first_node);
  if (taps.empty()) return nullptr;
  const std::shared_ptr<Tapping> tapping = make(std::move(reader));
  std::multimap<Edge, std::size_t> ends;
  for (std::size_t i = 0; i < sources.size(); ++i) {
    if (sources[i].tensor.requires_grad()) ends.emplace(edge_of(sources[i]), i);
  }

  std::vector<autograd::Node*> pending;
  for (auto& [node, node_taps] : taps) {
    node->add_pre_hook(std::make_unique<EntryHook>(tapping, std::move(node_taps)));
    pending.push_back(node);
  }
  std::unordered_set<autograd::Node*> visited(pending.begin(), pending.end());
  while (!pending.empty() && !ends.empty()) {
    autograd::Node* node = pending.back();
    pending.pop_back();
    Tapping::Exits exits;
    for (std::size_t edge = 0; edge < node->num_outputs(); ++edge) {
      autograd::Node* next = node->next_edge(edge).function.get();
      if (next == nullptr) continue;
      const auto [first, last] = ends.equal_range({next, node->next_edge(edge).input_nr});
      for (auto end = first; end != last; ++end) exits.emplace_back(edge, end->second);
      const bool is_within =
          first == last && next->sequence_nr() >= first_node && next->thread_id() == node->thread_id();
      if (is_within && visited.insert(next).second) pending.push_back(next);
    }
    if (!exits.empty()) node->add_post_hook(std::make_unique<ExitHook>(tapping, std::move(exits)));
  }
  return tapping;
}

void Gradients::tap(std::span<const at::Tensor> tensors, std::shared_ptr<Reader> reader) {
  const std::shared_ptr<Tapping> tapping = make(std::move(reader));
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (!tensors[i].requires_grad()) continue;
    const autograd::Edge edge = autograd::impl::gradient_edge(tensors[i]);
    if (!edge.function) continue;
    auto hook = std::make_unique<EntryHook>(tapping,
                                            std::vector<grad::Tap>{{.result = i, .gradient = edge.input_nr}});
    if (tensors[i].is_leaf()) {
      const std::scoped_lock lock(mutex_);
      unhookings_.emplace_back([node = edge.function, ours = hook.get()] {
        std::erase_if(node->pre_hooks(), [&](const auto& each) { return each.get() == ours; });
      });
    }
    edge.function->add_pre_hook(std::move(hook));
  }
}

void Gradients::cancel(const std::weak_ptr<Tapping>& tapping) {
  if (const std::shared_ptr<Tapping> alive = tapping.lock()) alive->flush(/*disarm=*/true);
}

void Gradients::flush(bool disarm) {
  std::unique_lock lock(mutex_);
  const auto tappings = disarm ? std::exchange(tappings_, {}) : tappings_;
  const auto unhookings = disarm ? std::exchange(unhookings_, {}) : decltype(unhookings_)();
  lock.unlock();
  for (const std::weak_ptr<Tapping>& each : tappings) {
    if (const std::shared_ptr<Tapping> alive = each.lock())
      attempt(counter_, "a gradient", [&] { alive->flush(disarm); });
  }
  for (const auto& unhook : unhookings) unhook();
}

}  // namespace freebench::record
