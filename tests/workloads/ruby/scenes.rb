# frozen_string_literal: true

# Plays the scene that its first argument names, for as many seconds of CPU time as the second gives.
#
# Before and after that it prints a line and waits for one, like the gates of `common.h`.

require 'fiddle' if RUBY_PLATFORM.start_with?('aarch64') && ARGV[0] == 'forked'
require 'zlib'
require_relative 'shop/cart'

def cpu_seconds = Process.clock_gettime(Process::CLOCK_THREAD_CPUTIME_ID)

def repeat
  finish = cpu_seconds + ARGV[1].to_f
  yield while cpu_seconds < finish
end

def split
  cart = Cart.new
  repeat { cart.checkout }
end

def compare = Cart.spin(2000) % 2

def sort_numbers = (1..16).to_a.sort { |_left, _right| compare }

def callback = repeat { sort_numbers }

def identity(number) = number

# Much of the time goes into entering and leaving the evaluator.
def brief = repeat { (1..5000).each { |number| identity(number) } }

def in_fiber
  Fiber.yield(Cart.spin(2000)) while Fiber.current.alive?
end

def fibers
  fiber = Fiber.new { in_fiber }
  repeat { fiber.resume }
end

def produce
  yield Cart.spin(2000) while Fiber.current.alive?
end

# The first frame of an enumerator's fiber is that of a method in C.
def enumerated
  numbers = to_enum(:produce).each_entry # rubocop:disable Lint/ToEnumArguments -- it is for another method
  repeat { numbers.next }
end

def anonymous
  worker = Class.new { def nameless = Cart.spin(2000) }.new
  def worker.own = nameless
  repeat { worker.own }
end

def deflate_without_the_lock
  data = Random.new(1).bytes(1 << 20)
  repeat { Zlib.deflate(data) }
end

def spin_with_the_lock = repeat { Cart.spin(1000) }

def threads
  [Thread.new { deflate_without_the_lock }, Thread.new { spin_with_the_lock }].each(&:join)
end

def mark_0 = Cart.spin(2000)

def mark_1 = Cart.spin(2000)

def mark_2 = Cart.spin(2000)

# Each class is dropped before long, and its method calls the mark that its number gives. The heap is compacted meanwhile.
def churn
  number = 100_000
  GC.auto_compact = true
  repeat do
    name = "Made_#{number += 1}"
    source = "class #{name}; def made_#{number} = 1.then { mark_#{number % 3} }; end; #{name}.new.made_#{number}"
    TOPLEVEL_BINDING.eval(source, "made_#{number}.rb")
    Object.send(:remove_const, name)
    GC.start(full_mark: false) if (number % 20).zero?
    GC.compact if (number % 200).zero?
  end
end

def descend(depth) = depth > 1 ? descend(depth - 1) : split

def deep = descend(500)

def descend_through_c(depth) = depth > 1 ? 1.upto(1) { descend_through_c(depth - 1) } : split

def deep_through_c = descend_through_c(600)

def größe = 合計

def 合計 = 𠮷野家

def 𠮷野家 = Cart.spin(2000)

def unicode = repeat { größe }

# Before Armv8.1, eBPF cannot read a page that a forked child has not yet touched itself.
def touch_memory
  File.read('/proc/self/smaps').scan(/^(\h+)-(\h+) rw-p .*?^Rss: +(\d+)/m) do |*range, resident|
    start, finish = range.map(&:hex)
    # A mapping that is mostly unused would take a fault for each page. If it is a stack, its end is what is in use.
    start = [start, finish - (4096 * resident.to_i)].max
    pages = Fiddle::Pointer.new(start)
    0.step(finish - start - 1, 4096) { |offset| pages[offset] }
  end
end

def forked
  Process.wait(fork do
    touch_memory if defined?(Fiddle)
    split
  end)
end

def wait_for_stock = sleep(0.02)

def block = 20.times { wait_for_stock }

# The library that the test preloads takes the place of this call, and overwrites its callers' structures.
def spoil = Process.getsid

def victim = spoil

# A collection is left unfinished, so that every walk reads the structures.
def corrupt
  GC.start(immediate_mark: false, immediate_sweep: false)
  victim
end

# A stack that is taken while the compiler runs is truncated, so that does its work first.
send(ARGV[0]) if defined?(RubyVM::YJIT) && RubyVM::YJIT.enabled?
$stdout.sync = true
puts 'ready'
$stdin.gets
send(ARGV[0])
puts
$stdin.gets
