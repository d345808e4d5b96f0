# Read through CMAKE_TOOLCHAIN_FILE, the only way into the CMake that Horovod's setup.py runs.
# It shortens the build, and leaves out no feature.

# The same optimisation, without debugging information.
set(CMAKE_CXX_FLAGS_RELWITHDEBINFO "-O2 -DNDEBUG" CACHE STRING "")

# Most of the time goes into headers, which a batch of files then reads once.
set(CMAKE_UNITY_BUILD ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 8)

function(adjust_gloo)
  if(TARGET compatible_gloo)
    # Gloo is there once for each C++ ABI, and TensorFlow 1.15 links only the older.
    set_target_properties(gloo PROPERTIES EXCLUDE_FROM_ALL ON)
    # This file has a private name that a header of the others declares too.
    set_source_files_properties(
      third_party/compatible_gloo/gloo/allreduce.cc
      TARGET_DIRECTORY compatible_gloo PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  endif()
endfunction()
cmake_language(DEFER DIRECTORY "${CMAKE_SOURCE_DIR}" CALL adjust_gloo)
