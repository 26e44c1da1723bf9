// A libtorch program, with no Python, whose float16 norm overflows.
#include <ATen/ops/full.h>
#include <freebench/freebench.h>

#include <iostream>

int main() {
  freebench::Session session;
  const at::Tensor x = at::full({4, 8}, 300, at::kHalf);
  at::Tensor normalised;
  {
    const freebench::Scope scope("norm");
    normalised = x.mul(x.pow(2).mean(-1, /*keepdim=*/true).rsqrt());
  }
  session.step();
  for (const freebench::Finding& finding : session.finish().findings) {
    std::cout << finding.kind << ' ' << finding.api << ' ' << finding.module << '\n';
  }
}
