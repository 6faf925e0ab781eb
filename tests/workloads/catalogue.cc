// cflags: -O2 -g
// A small C++ program that allocates as such programs do: nodes of maps, strings, and vectors that grow. It keeps the index.
#include <cstdio>
#include <map>
#include <memory>
#include <string>
#include <vector>

#define OWN_FRAME __attribute__((noipa))

using Index = std::map<int, std::string>;

OWN_FRAME static void index_item(Index &index, int item)
{
	index.emplace(item, std::string(300 + item % 700, 'i'));
}

OWN_FRAME static size_t render_page(int item)
{
	std::string page;

	for (int line = 0; line < 20 + item % 40; line++)
		page += "<li>an item of the catalogue</li>\n";
	return page.size();
}

OWN_FRAME static size_t rank_items(int item)
{
	std::vector<std::unique_ptr<double[]>> scores;

	for (int other = 0; other < 2 + item % 3; other++)
		scores.push_back(std::make_unique<double[]>(40 + 20 * other));
	return scores.size();
}

int main()
{
	auto *index = new Index;
	size_t sum = 0;

	for (int item = 0; item < 60000; item++) {
		index_item(*index, item);
		sum += render_page(item) + rank_items(item);
	}
	std::printf("%zu\n", sum + index->size());
}
