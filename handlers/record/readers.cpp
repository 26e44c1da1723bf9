#include "handlers/record/readers.h"

#include "intercept/traverse.h"

namespace freebench::record {
namespace {

using Parts = std::vector<Json>;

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

class EntryReader final : public Reader {
 public:
  /// Makes the entry's value of the parts for the results and for the sources, and of its other fields.
  using Compose = std::function<Json(Parts, Parts, const Json&)>;

  EntryReader(const EntrySink& sink, Entry entry, Side results, Side sources, Compose compose)
      : sink_(sink),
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
    const auto take = [](Side& side) { return std::exchange(side.parts, Parts(side.parts.size())); };
    Entry entry{.name = name(),
                .value = compose_(take(results_), take(sources_), entry_.value),
                .parent = entry_.parent,
                .is_saved = entry_.is_saved};
    ++passes_;
    sink_.add(std::move(entry));
  }

 private:
  /// A graph that is kept may be run backward again.
  [[nodiscard]] std::string name() const {
    return passes_ == 0 ? entry_.name : entry_.name + ".pass" + std::to_string(passes_ + 1);
  }

  void describe(Side& side, std::size_t index, const at::Tensor& gradient) {
    if (index < side.names.size())
      side.parts[index] = sink_.describer.value(gradient, name() + '.' + side.names[index]);
  }

  const EntrySink& sink_;
  Entry entry_;
  Side results_;
  Side sources_;
  Compose compose_;
  int passes_ = 0;
};

}  // namespace

std::shared_ptr<Reader> backward_reader(const EntrySink& sink, Entry entry, std::size_t sources,
                                        std::size_t results) {
  return std::make_shared<EntryReader>(sink, std::move(entry),
                                       numbered("input.", sink.describer.wants_inputs() ? results : 0),
                                       numbered("output.", sink.describer.wants_outputs() ? sources : 0),
                                       [](Parts in, Parts out, const Json& others) {
                                         Json made = object(5);
                                         made["input"] = std::move(in);
                                         made["output"] = std::move(out);
                                         made.update(others);
                                         return made;
                                       });
}

std::shared_ptr<Reader> parameters_reader(const EntrySink& sink, Entry entry,
                                          std::vector<std::string> names) {
  Side parameters{.names = names, .parts = Parts(names.size())};
  return std::make_shared<EntryReader>(
      sink, std::move(entry), Side(), std::move(parameters),
      [names = std::move(names)](const Parts& /*none*/, const Parts& gradients, const Json& /*others*/) {
        Json made = object(names.size());
        for (std::size_t i = 0; i < names.size(); ++i) {
          if (!gradients[i].is_null()) made[names[i]].push_back(gradients[i]);
        }
        return made;
      });
}

std::shared_ptr<Reader> saved_reader(const EntrySink& sink, Entry entry, const c10::IValue& value) {
  std::size_t count = 0;
  const c10::IValue shape = intercept::map_tensors(value, [&](const at::Tensor& /*tensor*/) {
    ++count;
    return intercept::placeholder();
  });
  return std::make_shared<EntryReader>(
      sink, std::move(entry), numbered("", count), Side(),
      [shape](const Parts& gradients, const Parts& /*none*/, const Json& /*others*/) {
        std::span<const Json> parts = gradients;
        return in_shape_of(shape, parts);
      });
}

}  // namespace freebench::record
