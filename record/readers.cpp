#include "record/readers.h"

#include "intercept/traverse.h"

namespace freebench::record {
namespace {

using Parts = std::vector<Draft>;

/// One side of an entry.
struct Side {
  std::vector<std::string> names;  // within the entry; none if the side is not wanted
  Parts parts;
};

Side numbered(const std::string& prefix, std::size_t count) {
  Side side{.parts = Parts(count)};
  for (std::size_t i = 0; i < count; ++i) side.names.push_back(prefix + std::to_string(i));
  return side;
}

Draft list_of(const Parts& parts) {
  Draft draft("[");
  for (const Draft& part : parts) draft.item() << (part.empty() ? Draft("null") : part);
  return draft << "]";
}

class EntryReader final : public Reader {
 public:
  /// Makes the entry's value of the parts for the results and for the sources, and of its other fields.
  using Compose = std::function<Draft(const Parts&, const Parts&, const Draft&)>;

  EntryReader(const Desk& desk, Entry entry, Side results, Side sources, Compose compose)
      : desk_(desk),
        entry_(std::move(entry)),
        results_(std::move(results)),
        sources_(std::move(sources)),
        compose_(std::move(compose)) {}

  void of_result(std::size_t index, const at::Tensor& gradient) override {
    describe(results_, index, gradient);
  }
  void of_source(std::size_t index, const at::Tensor& gradient) override {
    describe(sources_, index, gradient);
  }

  void finish() override {
    Entry entry = entry_;
    entry.name = name();
    entry.value = compose_(results_.parts, sources_.parts, entry_.value);
    for (Side* side : {&results_, &sources_}) side->parts.assign(side->parts.size(), Draft());
    ++passes_;
    desk_.add(std::move(entry));
  }

 private:
  /// A graph that is kept may be run backward again.
  [[nodiscard]] std::string name() const {
    return passes_ == 0 ? entry_.name : entry_.name + ".pass" + std::to_string(passes_ + 1);
  }

  void describe(Side& side, std::size_t index, const at::Tensor& gradient) {
    if (index < side.names.size())
      side.parts[index] = desk_.describer.value(gradient, name() + '.' + side.names[index]);
  }

  const Desk& desk_;
  Entry entry_;
  Side results_;
  Side sources_;
  Compose compose_;
  int passes_ = 0;
};

}  // namespace

std::shared_ptr<Reader> backward_reader(const Desk& desk, Entry entry, std::size_t sources,
                                        std::size_t results) {
  return std::make_shared<EntryReader>(desk, std::move(entry),
                                       numbered("input.", desk.describer.wants_inputs() ? results : 0),
                                       numbered("output.", desk.describer.wants_outputs() ? sources : 0),
                                       [](const Parts& in, const Parts& out, const Draft& others) {
                                         Draft draft("{");
                                         draft.key("input") << list_of(in);
                                         draft.key("output") << list_of(out);
                                         if (!others.empty()) draft.item() << others;
                                         return draft << "}";
                                       });
}

std::shared_ptr<Reader> parameters_reader(const Desk& desk, Entry entry, std::vector<std::string> names) {
  Side parameters{.names = names, .parts = Parts(names.size())};
  return std::make_shared<EntryReader>(
      desk, std::move(entry), Side(), std::move(parameters),
      [names = std::move(names)](const Parts& /*none*/, const Parts& gradients, const Draft& /*others*/) {
        Draft draft("{");
        for (std::size_t i = 0; i < names.size(); ++i) {
          if (!gradients[i].empty()) draft.key(names[i]) << "[" << gradients[i] << "]";
        }
        return draft << "}";
      });
}

std::shared_ptr<Reader> saved_reader(const Desk& desk, Entry entry, const c10::IValue& value) {
  std::size_t count = 0;
  const c10::IValue shape = intercept::map_tensors(value, [&](const at::Tensor& /*tensor*/) {
    ++count;
    return intercept::placeholder();
  });
  return std::make_shared<EntryReader>(
      desk, std::move(entry), numbered("", count), Side(),
      [shape](const Parts& gradients, const Parts& /*none*/, const Draft& /*others*/) {
        std::span<const Draft> parts = gradients;
        return in_shape_of(shape, parts);
      });
}

}  // namespace freebench::record
