# frozen_string_literal: true

# A Rails site with one page, which writes some items as JSON and others into a template. The two parts take about as long.
# `/peer` has stackprof sample the site for some seconds, and answers with the stacks.

require 'action_controller/railtie'
require 'action_view/railtie'
require 'stackprof'

# The application.
class Shop < Rails::Application
  config.root = '/tmp'
  config.eager_load = config.cache_classes = true
  config.secret_key_base = 'none'
  config.logger = Logger.new($stderr, level: :error)
  config.log_level = :error
  config.hosts.clear
  routes.append do
    get '/cart', to: 'carts#show'
    get '/peer', to: 'carts#peer'
  end
end
Shop.initialize!

# Its pages.
class CartsController < ActionController::Base
  prepend_view_path __dir__
  # stackprof gives the collector's time to no method. So while it runs, garbage is collected only between pages.
  before_action { GC.start(full_mark: false) if StackProf.running? && rand(10).zero? }

  def show
    # Pages that all take as long would keep in step with a peer that samples at each tick.
    stock = (0...rand(100..280)).map { |n| { name: "item #{n}", shelf: n % 7, price: n * 7919 % 10_007 / 100.0 } }
    items = stock.first(60).select { |item| item[:shelf] < 5 }.sort_by { |item| item[:price] }
    render '/cart', locals: { items:, stock: stock.to_json }
  end

  def peer
    GC.disable
    found = StackProf.run(mode: :cpu, interval: 1000, raw: true) { sleep params[:seconds].to_f }
    GC.enable
    render plain: folded(found[:raw], found[:frames])
  end

  private

  def folded(raw, frames)
    lines = []
    while (depth = raw.shift)
      names = raw.shift(depth).map { |id| frames[id][:name] }
      lines << "#{names.join(';')} #{raw.shift}\n"
    end
    lines.join
  end
end

run Shop
