<?php

/**
 * A Symfony site with one page, which sorts some items and fills in a template. With a `peer` in the query,
 * Excimer samples the request, and its stacks are added to `/out/peer`.
 */

namespace Shop;

use Symfony\Bundle\FrameworkBundle\FrameworkBundle;
use Symfony\Bundle\FrameworkBundle\Kernel\MicroKernelTrait;
use Symfony\Bundle\TwigBundle\TwigBundle;
use Symfony\Component\DependencyInjection\Loader\Configurator\ContainerConfigurator;
use Symfony\Component\HttpFoundation\Request;
use Symfony\Component\HttpFoundation\Response;
use Symfony\Component\HttpKernel\Kernel;
use Symfony\Component\Routing\Loader\Configurator\RoutingConfigurator;
use Twig\Environment;

require 'Symfony/Bundle/FrameworkBundle/autoload.php';
require 'Symfony/Bundle/TwigBundle/autoload.php';

class Site extends Kernel
{
    use MicroKernelTrait;

    public function registerBundles(): iterable
    {
        return [new FrameworkBundle(), new TwigBundle()];
    }

    public function getProjectDir(): string
    {
        return '/tmp';
    }

    protected function configureContainer(ContainerConfigurator $container): void
    {
        $container->extension('framework', ['secret' => 'none', 'router' => ['utf8' => true]]);
        $container->extension('twig', ['default_path' => __DIR__]);
    }

    protected function configureRoutes(RoutingConfigurator $routes): void
    {
        $routes->add('cart', '/cart')->controller('kernel::cart');
    }

    public function cart(Environment $twig): Response
    {
        $item = fn (int $n): array => ['name' => "item $n", 'shelf' => $n % 7, 'price' => $n * 7919 % 10007 / 100];
        // Pages that all take as long would keep in step with a peer that samples at each tick.
        $numbers = range(0, mt_rand(200, 999));
        $items = array_filter(array_map($item, $numbers), fn (array $item): bool => $item['shelf'] < 5);
        usort($items, fn (array $left, array $right): int => $left['price'] <=> $right['price']);
        return new Response($twig->render('cart.html.twig', ['items' => $items]));
    }
}

if (isset($_GET['peer'])) {
    $peer = new \ExcimerProfiler();
    $peer->setEventType(EXCIMER_CPU);
    $peer->setPeriod(0.001);
    $peer->start();
    register_shutdown_function(function () use ($peer): void {
        $peer->stop();
        // Its own format counts a sample once for each period in a tick, which would overstate how many there are.
        $name = fn (array $frame): string => ltrim(($frame['class'] ?? '') . '::' . $frame['function'], ':');
        $isNamed = fn (array $frame): bool => isset($frame['function']) && !isset($frame['closure_line']);
        $line = fn (\ExcimerLogEntry $sample): string
            => implode(';', array_map($name, array_filter(array_reverse($sample->getTrace()), $isNamed))) . " 1\n";
        file_put_contents('/out/peer', array_map($line, iterator_to_array($peer->getLog())), FILE_APPEND);
    });
}
$site = new Site('prod', false);
// Excimer's timer begins anew with each request, and is only as fine as the kernel's tick.
for ($more = isset($peer) ? 200 : 0; $more > 0; $more--) {
    $site->handle(Request::createFromGlobals());
}
$site->handle(Request::createFromGlobals())->send();
