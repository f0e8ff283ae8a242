package console

import (
	"bytes"
	"crypto/sha256"
	"embed"
	"fmt"
	"net/http"
	"net/url"
	"path"
	"strings"
	"sync"
	"time"
)

//go:embed assets
var assets embed.FS

// contentTypes does not leave it to the system's table, as a browser runs no module of a wrong type.
var contentTypes = map[string]string{
	".html": "text/html; charset=utf-8",
	".css":  "text/css; charset=utf-8",
	".js":   "text/javascript; charset=utf-8",
	".svg":  "image/svg+xml",
}

type file struct {
	content           []byte
	contentType, etag string
}

// files has the page at "/", and the other assets under "/assets/".
var files = sync.OnceValue(func() map[string]*file {
	byPath := map[string]*file{}
	entries, _ := assets.ReadDir("assets") // What is embedded can be read.
	for _, entry := range entries {
		name := "assets/" + entry.Name()
		content, _ := assets.ReadFile(name)
		f := &file{content, contentTypes[path.Ext(name)], fmt.Sprintf(`"%.12x"`, sha256.Sum256(content))}
		if entry.Name() == "index.html" {
			name = ""
		}
		byPath["/"+name] = f
	}
	return byPath
})

// serveFile serves anybody. The files hold nothing of the cluster, and the page says how to get in.
func serveFile(w http.ResponseWriter, r Request) {
	f := r.Route.file
	if f == files()["/"] && !strings.HasSuffix(r.OriginalPath, "/") {
		// The page's links are relative. So is this, which also holds behind a proxy that strips a prefix.
		w.Header().Set("Location", "./"+url.PathEscape(path.Base(r.OriginalPath))+"/")
		w.WriteHeader(http.StatusFound)
		return
	}
	w.Header().Set("Content-Type", f.contentType)
	w.Header().Set("Cache-Control", "private, no-cache")
	w.Header().Set("ETag", f.etag)
	http.ServeContent(w, r.Request, "", time.Time{}, bytes.NewReader(f.content))
}
