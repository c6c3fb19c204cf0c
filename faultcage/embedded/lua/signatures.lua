-- Torch7's mathematical functions. A row gives their names, the element types, and the parameters.
-- The first row that matches a call is used, and runs the kernel of the same name, or the one named after `>`.
--
--   out              the result: optional in `torch.f(...)`, and the object itself in `x:f(...)`
--   out? bytes? longs? samples?
--                    a result that is allocated when omitted: of the same type, a ByteTensor, a LongTensor, and
--                    multinomial's, which has the type of the input in cutorch only
--   inout            both an input and the result
--   x, x2            a tensor of the same type, with that many dimensions if given
--   self             an `x` that, in a method, is the object itself when omitted
--   index mask       a LongTensor and a ByteTensor
--   tensors sizes    a table of tensors; numbers, or a LongStorage of them
--   real             a number, converted to the element type
--   number int bool  as in Lua
--   dim              a dimension of the first input
--   =value           the default
--   @name=value      not passed by the caller; `@draw` is the generator, `@cuda` whether the type is a Cuda one
--   method: function:  limits the row to one call form
return [[
zero                                    | all   | inout
fill                                    | all   | inout real
zeros ones                              | all   | out sizes
eye                                     | all   | out int int=0
range                                   | all   | out number number number=1
linspace                                | float | out real real int=100
reshape repeatTensor                    | all   | out? x sizes
diag                                    | all   | out? x int=0
cat                                     | all   | out? x x int=-1
cat                                     | all   | out? tensors int=-1

add csub mul div                        | all   | out self real
add csub                                | all   | out self real=1 x
cmul cdiv cpow                          | all   | out self x
addcmul addcdiv                         | all   | out self real=1 x x
clamp                                   | all   | out self real real
cmin cmax                               | all   | out? self x
cmin cmax                               | all   | out? self real
abs sign neg                            | all   | out self
log log1p exp sqrt rsqrt sigmoid cinv   | float | out self
sin cos tan asin acos atan              | float | out self
sinh cosh tanh                          | float | out self
ceil floor round trunc frac             | float | out self
atan2                                   | float | out self x
lerp                                    | float | out self x real
pow                                     | float | out self real
pow                                     | float | out real self
lt le gt ge eq ne                       | all   | bytes? x real
lt le gt ge eq ne                       | all   | out x real
lt le gt ge eq ne                       | all   | bytes? x x
lt le gt ge eq ne                       | all   | out x x

sum prod mean min max                   | all   | x
sum prod mean                           | all   | out? x dim
min max                                 | all   | out? longs? x dim
all any                                 | Byte  | x
var std                                 | float | x bool=false
var std                                 | float | out? x dim bool=false
norm                                    | float | x real=2
norm                                    | float | out? x real dim
renorm                                  | float | out self real dim real
dist                                    | float | x x real=2
dot equal                               | all   | x x
trace                                   | all   | x2
cumsum cumprod                          | all   | out? x dim=1
sort                                    | all   | out? longs? x dim=last bool=false
topk                                    | all   | out? longs? x int=1 dim=last bool=false bool=false

mv                                      | all   | out x2 x1
mm                                      | all   | out x2 x2
bmm                                     | all   | out x3 x3
ger                                     | all   | out x1 x1
addmv                                   | all   | function: out real=1 x1 real=1 x2 x1
addmv                                   | all   | method: out @real=1 self1 real=1 x2 x1
addmv                                   | all   | method: out real self1 real x2 x1
addmm                                   | all   | function: out real=1 x2 real=1 x2 x2
addmm                                   | all   | method: out @real=1 self2 real=1 x2 x2
addmm                                   | all   | method: out real self2 real x2 x2
addr                                    | all   | function: out real=1 x2 real=1 x1 x1
addr                                    | all   | method: out @real=1 self2 real=1 x1 x1
addr                                    | all   | method: out real self2 real x1 x1
addbmm                                  | all   | function: out real=1 x2 real=1 x3 x3
addbmm                                  | all   | method: out @real=1 self2 real=1 x3 x3
addbmm                                  | all   | method: out real self2 real x3 x3
baddbmm                                 | all   | function: out real=1 x3 real=1 x3 x3
baddbmm                                 | all   | method: out @real=1 self3 real=1 x3 x3
baddbmm                                 | all   | method: out real self3 real x3 x3
cross                                   | all   | out? x x int=0
inverse                                 | float | out? x2

index gather                            | all   | out? x dim index
indexCopy indexAdd scatter              | all   | inout dim index x
indexFill scatter>scatterFill           | all   | inout dim index real
maskedSelect                            | all   | out? x mask
maskedCopy                              | all   | inout mask x
maskedFill                              | all   | inout mask real

rand randn                              | float | out @draw sizes
randperm                                | all   | out @draw int
random                                  | all   | inout @draw
random                                  | all   | inout @draw int
random                                  | all   | inout @draw int int
uniform normal cauchy                   | float | inout @draw real=0 real=1
logNormal                               | float | inout @draw real=1 real=2
exponential                             | float | inout @draw real
bernoulli                               | all   | inout @draw number=0.5
geometric                               | all   | inout @draw number @cuda
multinomial                             | float | samples? @draw x int bool=false
]]
