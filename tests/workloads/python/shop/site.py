"""A Django site with one page, which queries a database and fills in a template."""

from decimal import Decimal

from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.db import connection, models
from django.http import HttpRequest, HttpResponse
from django.template import engines
from django.urls import path

settings.configure(
    ROOT_URLCONF=__name__,
    ALLOWED_HOSTS=["*"],
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}},
    TEMPLATES=[{"BACKEND": "django.template.backends.django.DjangoTemplates"}],
    MIDDLEWARE=[
        "django.middleware.security.SecurityMiddleware",
        "django.middleware.common.CommonMiddleware",
        "django.middleware.csrf.CsrfViewMiddleware",
    ],
)
application = get_wsgi_application()


class Item(models.Model):
    name = models.CharField(max_length=40)
    shelf = models.IntegerField()
    price = models.DecimalField(max_digits=8, decimal_places=2)

    class Meta:
        app_label = "shop"


with connection.schema_editor() as editor:
    editor.create_model(Item)
Item.objects.bulk_create(Item(name=f"item {n}", shelf=n % 7, price=Decimal(n * 7919 % 10007) / 100) for n in range(60))

PAGE = engines["django"].from_string(
    "{% for item in items %}<li>{{ item.name }}, {{ item.shelf }}: {{ item.price|floatformat:2 }}{% endfor %}{{ total }}"
)


def cart(request: HttpRequest) -> HttpResponse:
    items = Item.objects.filter(shelf__lt=5).order_by("price")
    return HttpResponse(PAGE.render({"items": items, **items.aggregate(total=models.Sum("price"))}, request))


urlpatterns = [path("cart", cart)]
