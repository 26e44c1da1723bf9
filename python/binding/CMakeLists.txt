file(GLOB binding_sources CONFIGURE_DEPENDS *.cpp ../guard/*.cpp)
Python_add_library(_native MODULE WITH_SOABI ${binding_sources})
freebench_unite_folders(_native)
target_link_libraries(_native PRIVATE freebench freebench_rules ${TORCH_PYTHON_LIB}/libtorch_python.so)
set_target_properties(_native PROPERTIES INSTALL_RPATH "$ORIGIN")
if(NOT EXISTS ${TORCH_INCLUDE}/pybind11)  # PyPI's torch brings the version that it was built with
  find_package(pybind11 CONFIG REQUIRED)
  target_link_libraries(_native PRIVATE pybind11::headers)
endif()

set(in_wheel COMPONENT python EXCLUDE_FROM_ALL)
set(build freebench/${TORCH_BUILD_NAME})
file(CONFIGURE OUTPUT __init__.py CONTENT "\"\"\"The engine, built with torch @TORCH_VERSION@.\"\"\"\n" @ONLY)
install(TARGETS _native freebench LIBRARY DESTINATION ${build} ${in_wheel})
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/__init__.py DESTINATION ${build} ${in_wheel})
file(GLOB shared_yaml ${YAML_LIBRARY}.[0-9].[0-9])  # none beside an archive
if(shared_yaml)
  cmake_path(GET shared_yaml FILENAME soname)
  file(REAL_PATH ${shared_yaml} shared_yaml)
  install(FILES ${shared_yaml} RENAME ${soname} DESTINATION ${build} ${in_wheel})
endif()
if(FREEBENCH_TORCH)
  return()
endif()

add_custom_command(OUTPUT _build.py DEPENDS _native freebench ${PROJECT_SOURCE_DIR}/cmake/describe.py VERBATIM
                   COMMAND ${Python_EXECUTABLE} ${TORCH_PYTHON_FLAG} -W ignore ${PROJECT_SOURCE_DIR}/cmake/describe.py
                           $<TARGET_FILE_DIR:_native> ${PROJECT_VERSION} _build.py)
add_custom_target(freebench_description ALL DEPENDS _build.py)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/_build.py DESTINATION freebench ${in_wheel})

if(SKBUILD_STATE STREQUAL "wheel")
  # What `freebench build` compiles.
  set(folders cmake common compare config grad handlers include intercept perturb python report rules session)
  list(TRANSFORM folders REPLACE ".+" "${PROJECT_SOURCE_DIR}/\\0/*")
  file(GLOB_RECURSE sources RELATIVE ${PROJECT_SOURCE_DIR} ${folders})
  list(FILTER sources EXCLUDE REGEX __pycache__)
  execute_process(COMMAND ${CMAKE_COMMAND} -E tar czf ${CMAKE_CURRENT_BINARY_DIR}/_source.tar.gz --
                          CMakeLists.txt pyproject.toml README.md ${sources}
                  WORKING_DIRECTORY ${PROJECT_SOURCE_DIR} COMMAND_ERROR_IS_FATAL ANY)
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/_source.tar.gz DESTINATION freebench ${in_wheel})
  if(FREEBENCH_OTHER_BUILDS)
    install(DIRECTORY ${FREEBENCH_OTHER_BUILDS}/ DESTINATION . ${in_wheel})
  endif()
endif()
