"""PDFs written object by object, so that a test can give one any flaw."""

HELVETICA = b"<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>"
WORDS = b"BT /F 20 Tf 10 20 Td (Sum 815) Tj ET"


def stream(data, keys=b""):
    return b"<<%s/Length %d>>\nstream\n%s\nendstream" % (keys, len(data), data)


def pdf(*contents, size=(144, 72), font=HELVETICA, catalog=b"", page=b"", objects=(), keys=b""):
    """A page for each content. Object 3 is the font /F, and `objects` are 4 and up.

    Object 4 is also /X in each page's resources. `keys` are those of the contents' streams.
    """
    first = 4 + len(objects)
    kids = b" ".join(b"%d 0 R" % (first + 2 * n) for n in range(len(contents)))
    resources = b"/Font<</F 3 0 R>>" + b"/XObject<</X 4 0 R>>" * bool(objects)
    bodies = [
        b"<</Type/Catalog/Pages 2 0 R%s>>" % catalog,
        b"<</Type/Pages/Count %d/Kids[%s]>>" % (len(contents), kids),
        font,
        *objects,
    ]
    for content in contents:
        fields = *size, resources, len(bodies) + 2, page
        bodies += [
            b"<</Type/Page/Parent 2 0 R/MediaBox[0 0 %d %d]/Resources<<%s>>/Contents %d 0 R%s>>"
            % fields,
            stream(content, keys),
        ]
    file, offsets = bytearray(b"%PDF-1.7\n"), []
    for number, body in enumerate(bodies, 1):
        offsets.append(b"%010d 00000 n \n" % len(file))
        file += b"%d 0 obj\n%s\nendobj\n" % (number, body)
    count = len(bodies) + 1
    table = b"xref\n0 %d\n0000000000 65535 f \n%s" % (count, b"".join(offsets))
    end = b"trailer\n<</Size %d/Root 1 0 R>>\nstartxref\n%d\n%%%%EOF\n" % (count, len(file))
    return bytes(file + table + end)


def numbered(count, seed=0, **options):
    """Each page shows its number and the seed."""
    pages = (b"BT /F 20 Tf 4 12 Td (%d of %d) Tj ET" % (n, seed) for n in range(1, count + 1))
    return pdf(*pages, **options)


def cid_font(name=b"SimSun", encoding=b"UniGB-UCS2-H", ordering=b"GB1"):
    """A font with two bytes for each character, which the file names and does not hold."""
    about = b"<</Type/FontDescriptor/FontName/%s/Flags 4/FontBBox[0 -140 1000 860]>>" % name
    system = b"<</Registry(Adobe)/Ordering(%s)/Supplement 2>>" % ordering
    inner = b"<</Type/Font/Subtype/CIDFontType2/BaseFont/%s/CIDSystemInfo%s/FontDescriptor%s>>"
    outer = b"<</Type/Font/Subtype/Type0/BaseFont/%s/Encoding/%s/DescendantFonts[%s]>>"
    return outer % (name, encoding, inner % (name, system, about))


def wide_text(text, mode=0):
    return b"BT /F 20 Tf %d Tr 10 20 Td <%s> Tj ET" % (
        mode,
        text.encode("utf-16-be").hex().encode(),
    )


def picture_page(data, filter, size=(64, 64), keys=b"/ColorSpace/DeviceRGB/BitsPerComponent 8"):
    """A page that one picture fills."""
    about = b"/Type/XObject/Subtype/Image/Width %d/Height %d%s" % (*size, keys)
    picture = stream(data, about + (b"/Filter" + filter if filter else b""))
    return pdf(b"144 0 0 72 0 0 cm /X Do", objects=[picture])


def form_page(field, look=WORDS, has_form=False, content=b"", **options):
    """A page with one field. Without `look`, the field has no stored appearance."""
    form = b"/Type/XObject/Subtype/Form/BBox[0 0 120 50]/Resources<</Font<</F 3 0 R>>>>"
    widget = b"<</Type/Annot/Subtype/Widget/T(sum)/Rect[10 10 130 60]%s%s>>"
    objects = [stream(look or b"", form), widget % (field, b"/AP<</N 4 0 R>>" if look else b"")]
    catalog = b"/AcroForm<</Fields[5 0 R]/DR<</Font<</F 3 0 R>>>>>>" * has_form
    page = b"/Annots[5 0 R]" + options.pop("page", b"")
    return pdf(content, objects=objects, catalog=catalog, page=page, **options)
