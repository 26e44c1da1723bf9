file(GLOB binding_sources CONFIGURE_DEPENDS *.cpp)
Python_add_library(_native MODULE WITH_SOABI ${binding_sources})
freebench_unite_folders(_native)
target_link_libraries(_native PRIVATE freebench freebench_rules  ${TORCH_PYTHON_LIB}/libtorch_python.so)
set_target_properties(_native PROPERTIES INSTALL_RPATH "$ORIGIN")
if(NOT EXISTS ${TORCH_INCLUDE}/pybind11)  # PyPI's torch brings the version that it was built with
  find_package(pybind11 CONFIG REQUIRED)
  target_link_libraries(_native PRIVATE pybind11::headers)
endif()

configure_file(${PROJECT_SOURCE_DIR}/cmake/_build.py.in _build.py @ONLY)
install(TARGETS _native freebench LIBRARY DESTINATION freebench COMPONENT python EXCLUDE_FROM_ALL)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/_build.py DESTINATION freebench COMPONENT python EXCLUDE_FROM_ALL)
