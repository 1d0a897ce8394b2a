//! Draws a figure as SVG, and converts that to PNG or PDF with a font of its own.

use super::axis::{Axis, Scale};
use super::{Estimate, Figure, Line};
use berth_model::text::shortened;
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};
use resvg::{tiny_skia, usvg};
use std::error::Error;

/// Okabe and Ito's palette, which is safe for colour-blind readers. Grey stands for its yellow, which is faint on white.
const COLOURS: [(u8, u8, u8); 8] = [
    (0, 114, 178),
    (230, 159, 0),
    (0, 158, 115),
    (213, 94, 0),
    (204, 121, 167),
    (86, 180, 233),
    (34, 34, 34),
    (140, 140, 140),
];
/// Shapes keep lines apart in grey too. Their number has no factor in common with that of the colours.
const MARKERS: [&[(i32, i32)]; 5] = [
    &[(8, 0), (7, 4), (4, 7), (0, 8), (-4, 7), (-7, 4), (-8, 0), (-7, -4), (-4, -7), (0, -8), (4, -7), (7, -4)],
    &[(-7, -7), (7, -7), (7, 7), (-7, 7)],
    &[(0, -10), (9, 6), (-9, 6)],
    &[(0, -10), (10, 0), (0, 10), (-10, 0)],
    &[(0, 10), (9, -6), (-9, -6)],
];
const FONT: &str = "sans-serif";
/// Coordinates are whole numbers, so the figure is drawn large, and these many of them make an inch.
const DOTS_PER_INCH: f32 = 200.0;
const PLOT: (u32, u32) = (1100, 760);
const TEXT: u32 = 32;
const LETTER_WIDTH: u32 = 17;
const ROW: u32 = 40;
const LONGEST_LABEL: usize = 60;
const PNG_SCALE: f32 = 2.0;
const ERROR_NOTE: &str = "mean ± standard deviation";

#[derive(Clone, Copy)]
pub enum Format {
    Svg,
    Png,
    Pdf,
}

type Drawn<T = ()> = Result<T, Box<dyn Error>>;

/// XML has no place for control characters.
fn plain(text: &str, most: usize) -> String {
    shortened(text, most).replace(|letter: char| letter.is_control() || matches!(letter, '\u{fffe}' | '\u{ffff}'), " ")
}

fn width(text: &str) -> u32 {
    text.chars().count() as u32 * LETTER_WIDTH
}

fn title(axis: &Axis) -> String {
    plain(&axis.title, LONGEST_LABEL) + if axis.scale == Scale::Log { ", log scale" } else { "" }
}

fn colour(position: usize) -> RGBColor {
    let (red, green, blue) = COLOURS[position % COLOURS.len()];
    RGBColor(red, green, blue)
}

fn marker(position: usize) -> Polygon<(i32, i32)> {
    Polygon::new(MARKERS[position % MARKERS.len()], colour(position).filled())
}

impl Figure {
    fn labels(&self) -> Vec<String> {
        self.lines.iter().filter(|line| !line.label.is_empty()).map(|line| plain(&line.label, LONGEST_LABEL)).collect()
    }

    fn has_error_bars(&self) -> bool {
        self.lines.iter().flat_map(|line| &line.marks).any(|mark| mark.x.error.or(mark.y.error).is_some())
    }

    fn draw_legend(&self, area: &DrawingArea<SVGBackend<'_>, Shift>) -> Drawn {
        let style = TextStyle::from((FONT, TEXT)).pos(Pos::new(HPos::Left, VPos::Center));
        for (position, line) in self.lines.iter().enumerate().filter(|(_, line)| !line.label.is_empty()) {
            let y = (ROW * (position as u32 + 1)) as i32;
            area.draw(&PathElement::new([(0, y), (50, y)], colour(position).stroke_width(3)))?;
            area.draw(&(EmptyElement::at((25, y)) + marker(position)))?;
            area.draw_text(&plain(&line.label, LONGEST_LABEL), &style, (62, y))?;
        }
        Ok(())
    }

    fn draw_lines(&self, area: &DrawingArea<SVGBackend<'_>, Shift>) -> Drawn {
        let room = (PLOT.0 / LETTER_WIDTH) as usize / self.x.ticks.len().max(1);
        let x_label = |x: &f64| {
            plain(&self.x.label(*x), if matches!(self.x.scale, Scale::Categories(_)) { room.max(6) } else { 20 })
        };
        let y_label = |y: &f64| plain(&self.y.label(*y), LONGEST_LABEL / 2);
        let y_labels = self.y.ticks.iter().map(|tick| width(&y_label(tick))).max().unwrap_or(0);
        let mut chart = ChartBuilder::on(area)
            .margin(12)
            .margin_top(ROW)
            .margin_right(ROW)
            .x_label_area_size(2 * ROW + 12)
            .y_label_area_size(y_labels + ROW + 24)
            .build_cartesian_2d(self.x.clone(), self.y.clone())?;
        chart
            .configure_mesh()
            .disable_x_mesh()
            .bold_line_style(BLACK.mix(0.1).stroke_width(2))
            .axis_style(BLACK.stroke_width(2))
            .set_all_tick_mark_size(8)
            .label_style((FONT, TEXT))
            .x_label_formatter(&x_label)
            .y_label_formatter(&y_label)
            .x_desc(title(&self.x))
            .y_desc(title(&self.y))
            .draw()?;
        let has_order = [&self.x, &self.y].iter().all(|axis| !matches!(axis.scale, Scale::Categories(_)));
        for (position, Line { marks, .. }) in self.lines.iter().enumerate() {
            let stroke = colour(position).stroke_width(3);
            // Lines stand side by side within a category, so that equal values don't hide each other.
            let share = (position as f64 + 0.5) / self.lines.len() as f64 - 0.5;
            let shift = if matches!(self.x.scale, Scale::Categories(_)) { share / 2.0 } else { 0.0 };
            let places = || marks.iter().map(|mark| (mark.x.value + shift, mark.y.value));
            if has_order {
                chart.draw_series(LineSeries::new(places(), stroke))?;
            }
            let ends = |it: Estimate| it.error.map(|error| (it.value - error, it.value + error));
            for (mark, (x, y)) in marks.iter().zip(places()) {
                chart
                    .draw_series(ends(mark.y).map(|(low, high)| ErrorBar::new_vertical(x, low, y, high, stroke, 14)))?;
                chart.draw_series(
                    ends(mark.x).map(|(low, high)| ErrorBar::new_horizontal(y, low, x, high, stroke, 14)),
                )?;
            }
            chart.draw_series(places().map(|place| EmptyElement::at(place) + marker(position)))?;
        }
        if self.has_error_bars() {
            let style = TextStyle::from((FONT, TEXT * 3 / 4)).pos(Pos::new(HPos::Right, VPos::Center));
            area.draw_text(ERROR_NOTE, &style, ((PLOT.0 - ROW) as i32, ROW as i32 / 2))?;
        }
        Ok(())
    }

    fn svg(&self) -> Drawn<String> {
        let legend_width = self.labels().iter().map(|label| width(label) + 80).max().unwrap_or(0);
        let height = PLOT.1.max(ROW * (self.lines.len() as u32 + 1));
        let mut svg = String::new();
        {
            let whole = SVGBackend::with_string(&mut svg, (PLOT.0 + legend_width, height)).into_drawing_area();
            whole.fill(&WHITE)?;
            let (plot, legend) = whole.split_horizontally(PLOT.0);
            self.draw_lines(&plot)?;
            self.draw_legend(&legend)?;
            whole.present()?;
        }
        Ok(svg)
    }

    fn convert(&self, format: Format) -> Drawn<Vec<u8>> {
        let svg = self.svg()?;
        let tree = || {
            let mut options = usvg::Options::default();
            options.fontdb_mut().load_font_data(dejavu::sans::regular().to_vec());
            options.fontdb_mut().set_sans_serif_family("DejaVu Sans");
            usvg::Tree::from_str(&svg, &options)
        };
        match format {
            Format::Svg => Ok(svg.into_bytes()),
            Format::Pdf => {
                let page = svg2pdf::PageOptions { dpi: DOTS_PER_INCH };
                Ok(svg2pdf::to_pdf(&tree()?, Default::default(), page).map_err(|error| error.to_string())?)
            }
            Format::Png => {
                let tree = tree()?;
                let size = tree.size().to_int_size().scale_by(PNG_SCALE).ok_or("it has no size")?;
                let mut pixels = tiny_skia::Pixmap::new(size.width(), size.height()).ok_or("it has no size")?;
                resvg::render(&tree, tiny_skia::Transform::from_scale(PNG_SCALE, PNG_SCALE), &mut pixels.as_mut());
                Ok(pixels.encode_png()?)
            }
        }
    }

    /// Gives the contents of its file.
    pub fn render(&self, format: Format) -> Result<Vec<u8>, String> {
        self.convert(format).map_err(|error| error.to_string())
    }
}
