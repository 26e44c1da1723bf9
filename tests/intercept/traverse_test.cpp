#include "intercept/traverse.h"

#include "tests/support/testing.h"

namespace freebench::intercept {
namespace {

c10::IValue nested(int depth) {
  c10::IValue value = at::ones({1});
  for (int i = 0; i < depth; ++i) value = c10::ivalue::Tuple::create(value);
  return value;
}

std::vector<double> leaves(const c10::IValue& value) {
  std::vector<double> found;
  for_each_tensor(value, [&](const at::Tensor& tensor) { found.push_back(tensor.item<double>()); });
  return found;
}

TEST(Traverse, ReplacesTensorsInListsTuplesAndDictsAndLeavesTheOriginal) {
  const c10::Dict<std::string, at::Tensor> dict;
  dict.insert("k", test::values({3}));
  const c10::List<std::optional<at::Tensor>> list{std::optional(test::values({2})),
                                                  std::optional<at::Tensor>()};
  const c10::IValue value = c10::ivalue::Tuple::create({test::values({1}), 7, list, dict, at::Tensor()});

  const c10::IValue doubled = map_tensors(value, [](const at::Tensor& tensor) { return tensor * 2; });

  EXPECT_THAT(leaves(doubled), testing::ElementsAre(2, 4, 6));
  EXPECT_THAT(leaves(value), testing::ElementsAre(1, 2, 3));
  EXPECT_EQ(doubled.toTupleRef().elements()[1].toInt(), 7);
  EXPECT_TRUE(doubled.toTupleRef().elements()[2].isOptionalTensorList());
}

TEST(Traverse, StopsBeyondDepth400) {
  EXPECT_THAT(leaves(nested(400)), testing::ElementsAre(1));
  EXPECT_THAT([] { leaves(nested(401)); },
              testing::ThrowsMessage<std::length_error>(testing::HasSubstr("400 deep")));
}

}  // namespace
}  // namespace freebench::intercept
