find_package(GTest REQUIRED)
file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS *_test.cpp)
list(FILTER test_sources EXCLUDE REGEX "/rules/[^/]*$")
add_executable(freebench_tests ${test_sources})
set_target_properties(freebench_tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_link_libraries(freebench_tests PRIVATE freebench_engine freebench::torch_backends GTest::gmock GTest::gtest_main)
target_compile_options(freebench_tests PRIVATE -O0)  # the engine is optimised; its tests need only compile quickly

add_subdirectory(rules)

add_executable(freebench_threads threads/budget.cpp)
target_link_libraries(freebench_threads PRIVATE freebench_engine)

if(FREEBENCH_SANITIZE)
  add_executable(freebench_fuzz fuzz/parsers.cpp)
  target_link_options(freebench_fuzz PRIVATE -fsanitize=fuzzer)
else()
  add_library(freebench_fuzz OBJECT fuzz/parsers.cpp)  # for clang-tidy
endif()
target_link_libraries(freebench_fuzz PRIVATE freebench_engine)

file(GLOB backend_sources CONFIGURE_DEPENDS accelerator/backend/*.cpp)
add_library(freebench_simulated MODULE ${backend_sources})
set_target_properties(freebench_simulated PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_include_directories(freebench_simulated PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(freebench_simulated PRIVATE freebench)
target_compile_options(freebench_simulated PRIVATE -O1 -fno-strict-aliasing)
