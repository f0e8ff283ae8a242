package caddymodule

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var (
	// wholeCaddyfile finds the examples that start with global options.
	wholeCaddyfile = regexp.MustCompile("(?s)```caddyfile\n(\\{\n.*?)```")
	codeBlock      = regexp.MustCompile("(?s)```.*?```")
	localLink      = regexp.MustCompile(`\]\(([^):#]*)(?:#([^)]*))?\)`)
	heading        = regexp.MustCompile(`(?m)^#+ (.*)$`)
	notInAnchors   = regexp.MustCompile(`[^\w\- ]`)
)

// manual returns the path of every page.
func manual(t *testing.T) (pages []string) {
	for _, pattern := range []string{"../*.md", "../docs/*.md", "../docs/*/*.md"} {
		found, err := filepath.Glob(pattern)
		require.NoError(t, err)
		require.NotEmpty(t, found, pattern)
		pages = append(pages, found...)
	}
	return pages
}

func TestEveryCaddyfileInTheManualAdapts(t *testing.T) {
	examples := map[string]string{"Caddyfile.example": read(t, "../Caddyfile.example")}
	for _, page := range manual(t) {
		for i, match := range wholeCaddyfile.FindAllStringSubmatch(read(t, page), -1) {
			examples[fmt.Sprintf("%s, example %d", page, i+1)] = match[1]
		}
	}
	for name, text := range examples {
		_, err := adapt(text)
		require.NoError(t, err, name)
	}
}

func TestEveryLinkInTheManualLeadsSomewhere(t *testing.T) {
	prose := func(page string) string { return codeBlock.ReplaceAllString(read(t, page), "") }
	for _, page := range manual(t) {
		for _, link := range localLink.FindAllStringSubmatch(prose(page), -1) {
			target, anchor := page, link[2]
			if link[1] != "" {
				target = filepath.Join(filepath.Dir(page), link[1])
			}
			_, err := os.Stat(target)
			if !assert.NoError(t, err, page) || anchor == "" {
				continue
			}
			var anchors []string
			for _, title := range heading.FindAllStringSubmatch(prose(target), -1) {
				anchors = append(anchors, strings.ReplaceAll(notInAnchors.ReplaceAllString(strings.ToLower(title[1]), ""), " ", "-"))
			}
			assert.Contains(t, anchors, anchor, "%s links to %s", page, target)
		}
	}
}
