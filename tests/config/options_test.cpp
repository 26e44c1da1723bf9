#include "tests/support/testing.h"

namespace freebench {
namespace {

using test::refuses_with;
using testing::ElementsAre;
using OptionsFile = test::InFolder;

TEST_F(OptionsFile, MeansTheSameHoweverItWasSaved) {
  for (const char* text : {
           "perturb: bit_noise\nsteps: [0, 4-6]\nops: [mm, '*norm']\nquiet: true\n",
           "\xEF\xBB\xBFperturb: Bit_Noise\r\nsteps: 0, 4 - 6\r\nops:\r\n\t- mm\r\n\t- '*norm'\r\nquiet: "
           "yes\r\n",
           "{\n\t\"perturb\":\t\"bit_noise\",\n\t\"steps\": [\"0\", \"4-6\"],\n\t\"ops\": \"mm,*norm\",\n"
           "\t\"quiet\": \"true\", \"modules\": null\n}",
       }) {
    const Options got = load_options(write("options", text));
    EXPECT_EQ(got.perturb, "bit_noise");
    EXPECT_THAT(got.steps, ElementsAre(Range(0), Range(4, 6)));
    EXPECT_THAT(got.ops, ElementsAre("mm", "*norm"));
    EXPECT_TRUE(got.quiet);
    EXPECT_EQ(got.out, "freebench-out");
  }
}

TEST_F(OptionsFile, LeavesTextWithinQuotesAsItIs) {
  const std::string odd = "a\tb\xC2\xA0z";
  for (const std::string& text :
       {"# it's\nout:\t'" + odd + "'\n", "// it's\r{\"out\":\xC2\xA0\"" + odd + "\"}"})
    EXPECT_EQ(load_options(write("options", text)).out, odd);
}

TEST_F(OptionsFile, NamesTheLineAndTheWayOut) {
  const auto loading = [&](const char* text) {
    return [file = write("o.yaml", text)] { load_options(file); };
  };
  EXPECT_THAT(loading("quiet: true\npertub: to_cpu"),
              refuses_with("o.yaml, line 2", "pertub", "mean 'perturb'"));
  EXPECT_THAT(loading("\n\nperturb: bitnoise"), refuses_with("line 3", "'bitnoise'", "mean 'bit_noise'"));
  EXPECT_THAT(loading("steps:\n - 1\n - 6-4"), refuses_with("line 3", "steps", "'6-4'", "4-6"));
  EXPECT_THAT(loading("ranks: -1"), refuses_with("ranks", "'-1'"));
  EXPECT_THAT(loading("quiet: maybe"), refuses_with("quiet", "'maybe'", "true or false"));
  EXPECT_THAT(loading("out: a\nout: b"), refuses_with("line 2", "twice"));
  EXPECT_THAT(loading("ops: [[a]]"), refuses_with("ops", "got a list"));
  EXPECT_THAT(loading("ops: [a"), refuses_with("not YAML or JSON"));
  EXPECT_THAT(loading("just words"), refuses_with("name: value"));
  EXPECT_THAT([&] { load_options(folder() / "absent"); }, refuses_with("absent", "No such file"));
  EXPECT_THAT([&] { load_options(folder()); }, refuses_with("cannot read"));
}

TEST(Options, AreCheckedWhenSetDirectly) {
  EXPECT_NO_THROW(validate(Options{}));
  EXPECT_THAT([] { validate(Options{.handler = "chek"}); },
              refuses_with("handler", "'chek'", "mean 'check'"));
  EXPECT_THAT([] { validate(Options{.steps = {{5, 2}}}); }, refuses_with("steps", "{5, 2}"));
  EXPECT_THAT([] { validate(Options{.perturb = "add_noise", .handler = "fix"}); },
              refuses_with("fix", "add_noise", "no better"));
}

}  // namespace
}  // namespace freebench
