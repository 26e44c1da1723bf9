# Defines freebench_rules: the folders that need no torch.
cmake_path(GET CMAKE_CURRENT_LIST_DIR PARENT_PATH root)
include(${CMAKE_CURRENT_LIST_DIR}/Libraries.cmake)
file(GLOB rules_sources CONFIGURE_DEPENDS ${root}/common/*.cpp ${root}/rules/*.cpp)
add_library(freebench_rules STATIC ${rules_sources})
set_target_properties(freebench_rules PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_include_directories(freebench_rules PUBLIC ${root} ${root}/include)
target_link_libraries(freebench_rules PUBLIC freebench::Boost)
